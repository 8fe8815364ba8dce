// The SIMD decoder of binary weights.
#if defined(TARE_LAYOUTS_BINARY_CPU_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TARE_LAYOUTS_BINARY_CPU_INL_H
#undef TARE_LAYOUTS_BINARY_CPU_INL_H
#else
#define TARE_LAYOUTS_BINARY_CPU_INL_H
#endif

#include <cstring>

#include "device/cpu.h"
#include "layouts/binary/format.h"
#include "layouts/groups/reader-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tare::HWY_NAMESPACE {

template <>
struct QuadDecoder<BinaryCode> {
  static constexpr int kOffset = BinaryCode::kMaxMagnitude;

  explicit QuadDecoder(const uint8_t* shared) : salience_(BinaryCode::salience(shared)) {
    for (uint32_t index = 0; index < 16; ++index) {
      table_[index] =
          static_cast<uint8_t>(BinaryCode::level_of(shared, index >= 8, index % 8) + kOffset);
    }
  }

  /// A word's nibbles hold two quads, and above them one bit of each of the last two.
  [[nodiscard]] HWY_INLINE Bytes decode(const WordCursor& words, int column, int quad,
                                        int part) const {
    uint32_t salient = 0;
    std::memcpy(&salient, salience_ + column, sizeof salient);
    Bytes indices = hn::BitCast(kBytes, hn::ShiftLeft<3>(hn::Set(kWords, salient)));
    const int nibble = quad % 2 * 4;
    if (quad < 6) {
      indices = hn::Or(indices, move_bits(words.load(quad / 2, part), nibble, 3));
    } else {
#pragma GCC unroll 3
      for (int word = 0; word < 3; ++word) {
        indices = hn::Or(indices, move_bits(words.load(word, part), nibble + 3, 1, word));
      }
    }
    return hn::TableLookupBytes(hn::LoadDup128(kBytes, table_), indices);
  }

 private:
  alignas(16) uint8_t table_[16];  // By salience, and then by code.
  const uint8_t* salience_;
};

template <class Hold>
void pack_binary(dev::Cpu& device, const TensorSource& source, Weights /*weights*/,
                 const Hold& hold) {
  if (source.encoding.format == BinaryCode::kName) {
    hold(GroupPanels<BinaryCode>(source, device.pool, device.weights, kBandRows));
  }
}

}  // namespace tare::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
