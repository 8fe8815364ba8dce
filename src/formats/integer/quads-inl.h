// The SIMD decoder of int8 and int4.
#if defined(TARE_FORMATS_INTEGER_QUADS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TARE_FORMATS_INTEGER_QUADS_INL_H
#undef TARE_FORMATS_INTEGER_QUADS_INL_H
#else
#define TARE_FORMATS_INTEGER_QUADS_INL_H
#endif

#include "formats/groups/reader-inl.h"
#include "formats/integer/code.h"

HWY_BEFORE_NAMESPACE();
namespace tare::HWY_NAMESPACE {

template <int Bits>
struct QuadDecoder<IntegerCode<Bits>> {
  static constexpr int kOffset = Bits == 8 ? 0 : IntegerCode<Bits>::kZero;

  explicit QuadDecoder(const uint8_t* /*shared*/) {}

  HWY_INLINE void decode(const Bytes* words, int /*column*/, Bytes* quads) const {
#pragma GCC unroll 8
    for (int word = 0; word < Bits; ++word) {
      if constexpr (Bits == 8) {
        quads[word] = words[word];
      } else {
        split_nibbles(words[word], 15, quads + 2 * word);
      }
    }
  }
};

}  // namespace tare::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
