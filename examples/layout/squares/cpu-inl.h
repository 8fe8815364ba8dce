#if defined(TARE_LAYOUTS_SQUARES_CPU_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TARE_LAYOUTS_SQUARES_CPU_INL_H
#undef TARE_LAYOUTS_SQUARES_CPU_INL_H
#else
#define TARE_LAYOUTS_SQUARES_CPU_INL_H
#endif

#include "device/cpu.h"
#include "layouts/groups/reader-inl.h"
#include "squares/format.h"

HWY_BEFORE_NAMESPACE();
namespace tare::HWY_NAMESPACE {

template <>
struct QuadDecoder<SquaresCode> {
  static constexpr int kOffset = 25;  // The largest magnitude.

  explicit QuadDecoder(const uint8_t* shared) {
    for (uint32_t code = 0; code < 16; ++code) {
      table_[code] = static_cast<uint8_t>(SquaresCode::level(shared, 0, code) + kOffset);
    }
  }

  [[nodiscard]] HWY_INLINE Bytes decode(const WordCursor& words, int /*column*/, int quad,
                                        int part) const {
    const Bytes codes = move_bits(words.load(quad / 2, part), quad % 2 * 4, 4);
    return hn::TableLookupBytes(hn::LoadDup128(kBytes, table_), codes);
  }

 private:
  alignas(16) uint8_t table_[16];
};

template <class Hold>
void pack_squares(dev::Cpu& device, const TensorSource& source, Weights /*weights*/,
                  const Hold& hold) {
  if (source.encoding.format == SquaresCode::kName) {
    hold(GroupPanels<SquaresCode>(source, device.pool, device.weights, kBandRows));
  }
}

}  // namespace tare::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
