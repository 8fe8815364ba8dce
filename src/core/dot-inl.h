// Products of integers, which Highway 1.0 lacks. Lane i of a result is made of lanes 2i and 2i + 1.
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
// add_short_pairs(sums, a, b)   adds the products of 16-bit lanes to the sums
#if HWY_ARCH_ARM

HWY_INLINE Shorts multiply_pairs(Bytes a, Bytes b) {
  const int8x16_t left = vreinterpretq_s8_u8(a.raw);
  const int8x16_t right = vreinterpretq_s8_u8(b.raw);
  return Shorts(
      vpaddq_s16(vmull_s8(vget_low_s8(left), vget_low_s8(right)), vmull_high_s8(left, right)));
}
HWY_INLINE Shorts multiply_signed_pairs(Bytes a, Bytes b) { return multiply_pairs(a, b); }
HWY_INLINE Ints add_pairs(Shorts sums) { return Ints(vpaddlq_s16(sums.raw)); }
HWY_INLINE Ints add_short_pairs(Ints sums, Shorts a, Shorts b) {
  const int32x4_t lower = vmull_s16(vget_low_s16(a.raw), vget_low_s16(b.raw));
  return hn::Add(sums, Ints(vpaddq_s32(lower, vmull_high_s16(a.raw, b.raw))));
}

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
HWY_INLINE Ints add_short_pairs(Ints sums, Shorts a, Shorts b) {
  return hn::Add(sums, Ints{_mm512_madd_epi16(a.raw, b.raw)});
}

#elif HWY_TARGET == HWY_AVX2

HWY_INLINE Shorts multiply_pairs(Bytes a, Bytes b) { return {_mm256_maddubs_epi16(a.raw, b.raw)}; }
HWY_INLINE Shorts multiply_signed_pairs(Bytes a, Bytes b) {
  return {_mm256_maddubs_epi16(_mm256_abs_epi8(a.raw), _mm256_sign_epi8(b.raw, a.raw))};
}
HWY_INLINE Ints add_pairs(Shorts sums) {
  return {_mm256_madd_epi16(sums.raw, _mm256_set1_epi16(1))};
}
HWY_INLINE Ints add_short_pairs(Ints sums, Shorts a, Shorts b) {
  return hn::Add(sums, Ints{_mm256_madd_epi16(a.raw, b.raw)});
}

#else

HWY_INLINE Shorts multiply_pairs(Bytes a, Bytes b) { return {_mm_maddubs_epi16(a.raw, b.raw)}; }
HWY_INLINE Shorts multiply_signed_pairs(Bytes a, Bytes b) {
  return {_mm_maddubs_epi16(_mm_abs_epi8(a.raw), _mm_sign_epi8(b.raw, a.raw))};
}
HWY_INLINE Ints add_pairs(Shorts sums) { return {_mm_madd_epi16(sums.raw, _mm_set1_epi16(1))}; }
HWY_INLINE Ints add_short_pairs(Ints sums, Shorts a, Shorts b) {
  return hn::Add(sums, Ints{_mm_madd_epi16(a.raw, b.raw)});
}

#endif

}  // namespace tare::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
