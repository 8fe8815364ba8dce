// Products of bytes, which Highway 1.0 lacks. Lane i of a result is made of lanes 2i and 2i + 1.
#if defined(TARE_CORE_DOT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TARE_CORE_DOT_INL_H
#undef TARE_CORE_DOT_INL_H
#else
#define TARE_CORE_DOT_INL_H
#endif

#include "core/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tare::HWY_NAMESPACE {

constexpr hn::ScalableTag<int16_t> kShorts;
constexpr hn::ScalableTag<int32_t> kInts;
using Shorts = hn::Vec<hn::ScalableTag<int16_t>>;
using Ints = hn::Vec<hn::ScalableTag<int32_t>>;

// multiply_pairs(a, b)          for a from 0 to 127, and signed b
// multiply_signed_pairs(a, b)   for signed a, and b from -127 to 127
// add_pairs(sums)               widens them
#if HWY_ARCH_ARM

HWY_INLINE Shorts multiply_pairs(Bytes a, Bytes b) {
  const int8x16_t left = vreinterpretq_s8_u8(a.raw);
  const int8x16_t right = vreinterpretq_s8_u8(b.raw);
  return Shorts(
      vpaddq_s16(vmull_s8(vget_low_s8(left), vget_low_s8(right)), vmull_high_s8(left, right)));
}
HWY_INLINE Shorts multiply_signed_pairs(Bytes a, Bytes b) { return multiply_pairs(a, b); }
HWY_INLINE Ints add_pairs(Shorts sums) { return Ints(vpaddlq_s16(sums.raw)); }

#elif HWY_TARGET <= HWY_AVX3

HWY_INLINE Shorts multiply_pairs(Bytes a, Bytes b) { return {_mm512_maddubs_epi16(a.raw, b.raw)}; }
HWY_INLINE Shorts multiply_signed_pairs(Bytes a, Bytes b) {
  const __m512i flipped =
      _mm512_mask_sub_epi8(b.raw, _mm512_movepi8_mask(a.raw), _mm512_setzero_si512(), b.raw);
  return {_mm512_maddubs_epi16(_mm512_abs_epi8(a.raw), flipped)};
}
HWY_INLINE Ints add_pairs(Shorts sums) {
  return {_mm512_madd_epi16(sums.raw, _mm512_set1_epi16(1))};
}

#elif HWY_TARGET == HWY_AVX2

HWY_INLINE Shorts multiply_pairs(Bytes a, Bytes b) { return {_mm256_maddubs_epi16(a.raw, b.raw)}; }
HWY_INLINE Shorts multiply_signed_pairs(Bytes a, Bytes b) {
  return {_mm256_maddubs_epi16(_mm256_abs_epi8(a.raw), _mm256_sign_epi8(b.raw, a.raw))};
}
HWY_INLINE Ints add_pairs(Shorts sums) {
  return {_mm256_madd_epi16(sums.raw, _mm256_set1_epi16(1))};
}

#else

HWY_INLINE Shorts multiply_pairs(Bytes a, Bytes b) { return {_mm_maddubs_epi16(a.raw, b.raw)}; }
HWY_INLINE Shorts multiply_signed_pairs(Bytes a, Bytes b) {
  return {_mm_maddubs_epi16(_mm_abs_epi8(a.raw), _mm_sign_epi8(b.raw, a.raw))};
}
HWY_INLINE Ints add_pairs(Shorts sums) { return {_mm_madd_epi16(sums.raw, _mm_set1_epi16(1))}; }

#endif

}  // namespace tare::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
