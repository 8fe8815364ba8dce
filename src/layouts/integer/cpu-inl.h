// The SIMD decoder of int8 and int4.
#if defined(TARE_LAYOUTS_INTEGER_CPU_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TARE_LAYOUTS_INTEGER_CPU_INL_H
#undef TARE_LAYOUTS_INTEGER_CPU_INL_H
#else
#define TARE_LAYOUTS_INTEGER_CPU_INL_H
#endif

#include "device/cpu.h"
#include "layouts/groups/reader-inl.h"
#include "layouts/integer/format.h"

HWY_BEFORE_NAMESPACE();
namespace tare::HWY_NAMESPACE {

template <int Bits>
struct QuadDecoder<IntegerCode<Bits>> {
  static constexpr int kOffset = Bits == 8 ? 0 : IntegerCode<Bits>::kZero;

  explicit QuadDecoder(const uint8_t* /*shared*/) {}

  [[nodiscard]] HWY_INLINE Bytes decode(const WordCursor& words, int /*column*/, int quad,
                                        int part) const {
    return move_bits(words.load(quad * Bits / 8, part), quad * Bits % 8, Bits);
  }
};

template <class Hold>
void pack_integer(dev::Cpu& device, const TensorSource& source, Weights /*weights*/,
                  const Hold& hold) {
  if (source.encoding.format == IntegerCode<8>::kName) {
    hold(GroupPanels<IntegerCode<8>>(source, device.pool, device.weights, kBandRows));
  }
  if (source.encoding.format == IntegerCode<4>::kName) {
    hold(GroupPanels<IntegerCode<4>>(source, device.pool, device.weights, kBandRows));
  }
}

}  // namespace tare::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
