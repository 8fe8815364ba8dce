// Products of integers, which Highway 1.0 lacks. Lane i of a result is made of lanes 2i and 2i + 1.
#if defined(TARE_CORE_DOT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TARE_CORE_DOT_INL_H
#undef TARE_CORE_DOT_INL_H
#else
#define TARE_CORE_DOT_INL_H
#endif

#include "core/simd-inl.h"

#if HWY_ARCH_ARM
#include <sys/auxv.h>
#else
#include <cpuid.h>
#endif

HWY_BEFORE_NAMESPACE();
namespace tare::HWY_NAMESPACE {

constexpr hn::ScalableTag<int16_t> kShorts;
constexpr hn::ScalableTag<int32_t> kInts;
using Shorts = hn::Vec<hn::ScalableTag<int16_t>>;
using Ints = hn::Vec<hn::ScalableTag<int32_t>>;

HWY_INLINE Bytes sizes_of(Bytes signed_bytes) {
  return hn::BitCast(kBytes, hn::Abs(hn::BitCast(hn::ScalableTag<int8_t>(), signed_bytes)));
}

/// The same vector, worked out here and now. Compilers otherwise regroup a chain of integer sums
/// into a tree, for which the registers do not suffice.
template <class Vector>
HWY_INLINE Vector settled(Vector vector) {
#if HWY_ARCH_ARM
  asm volatile("" : "+w"(vector.raw));
#else
  asm volatile("" : "+v"(vector.raw));
#endif
  return vector;
}

// multiply_pairs(a, b)                       for a from 0 to 127, and signed b
// multiply_signed_pairs(a, sizes_of(a), b)   for signed a, and b from -127 to 127
// add_pairs(sums)                            widens them
// add_short_pairs(sums, a, b)                adds the products of 16-bit lanes to the sums
#if HWY_ARCH_ARM

HWY_INLINE Shorts multiply_pairs(Bytes a, Bytes b) {
  const int8x16_t left = vreinterpretq_s8_u8(a.raw);
  const int8x16_t right = vreinterpretq_s8_u8(b.raw);
  return Shorts(
      vpaddq_s16(vmull_s8(vget_low_s8(left), vget_low_s8(right)), vmull_high_s8(left, right)));
}
HWY_INLINE Shorts multiply_signed_pairs(Bytes a, Bytes /*sizes*/, Bytes b) {
  return multiply_pairs(a, b);
}
HWY_INLINE Ints add_pairs(Shorts sums) { return Ints(vpaddlq_s16(sums.raw)); }
HWY_INLINE Ints add_short_pairs(Ints sums, Shorts a, Shorts b) {
  const int32x4_t lower = vmull_s16(vget_low_s16(a.raw), vget_low_s16(b.raw));
  return hn::Add(sums, Ints(vpaddq_s32(lower, vmull_high_s16(a.raw, b.raw))));
}

#elif HWY_TARGET <= HWY_AVX3

HWY_INLINE Shorts multiply_pairs(Bytes a, Bytes b) { return {_mm512_maddubs_epi16(a.raw, b.raw)}; }
HWY_INLINE Shorts multiply_signed_pairs(Bytes a, Bytes sizes, Bytes b) {
  const __m512i flipped =
      _mm512_mask_sub_epi8(b.raw, _mm512_movepi8_mask(a.raw), _mm512_setzero_si512(), b.raw);
  return {_mm512_maddubs_epi16(sizes.raw, flipped)};
}
HWY_INLINE Ints add_pairs(Shorts sums) {
  return {_mm512_madd_epi16(sums.raw, _mm512_set1_epi16(1))};
}
HWY_INLINE Ints add_short_pairs(Ints sums, Shorts a, Shorts b) {
  return hn::Add(sums, Ints{_mm512_madd_epi16(a.raw, b.raw)});
}

#elif HWY_TARGET == HWY_AVX2

HWY_INLINE Shorts multiply_pairs(Bytes a, Bytes b) { return {_mm256_maddubs_epi16(a.raw, b.raw)}; }
HWY_INLINE Shorts multiply_signed_pairs(Bytes a, Bytes sizes, Bytes b) {
  return {_mm256_maddubs_epi16(sizes.raw, _mm256_sign_epi8(b.raw, a.raw))};
}
HWY_INLINE Ints add_pairs(Shorts sums) {
  return {_mm256_madd_epi16(sums.raw, _mm256_set1_epi16(1))};
}
HWY_INLINE Ints add_short_pairs(Ints sums, Shorts a, Shorts b) {
  return hn::Add(sums, Ints{_mm256_madd_epi16(a.raw, b.raw)});
}

#else

HWY_INLINE Shorts multiply_pairs(Bytes a, Bytes b) { return {_mm_maddubs_epi16(a.raw, b.raw)}; }
HWY_INLINE Shorts multiply_signed_pairs(Bytes a, Bytes sizes, Bytes b) {
  return {_mm_maddubs_epi16(sizes.raw, _mm_sign_epi8(b.raw, a.raw))};
}
HWY_INLINE Ints add_pairs(Shorts sums) { return {_mm_madd_epi16(sums.raw, _mm_set1_epi16(1))}; }
HWY_INLINE Ints add_short_pairs(Ints sums, Shorts a, Shorts b) {
  return hn::Add(sums, Ints{_mm_madd_epi16(a.raw, b.raw)});
}

#endif

// add_quads(sums, a, b) adds the four products of bytes in each lane to the sums, in one
// instruction that only some processors of a target have: ask has_quad_products() first. It is in
// assembly, since intrinsics would need each such processor to be a target of its own.
// `b` is signed, and `a` is too if kQuadsAreSigned.
constexpr bool kQuadsAreSigned = HWY_ARCH_ARM;
constexpr bool kMayHaveQuadProducts = HWY_ARCH_ARM || HWY_TARGET <= HWY_AVX2;

HWY_INLINE Ints add_quads(Ints sums, Bytes a, Bytes b) {
#if HWY_ARCH_ARM
  asm(".arch armv8.2-a+crypto+dotprod\n\tsdot %0.4s, %1.16b, %2.16b"
      : "+w"(sums.raw)
      : "w"(a.raw), "w"(b.raw));
#elif HWY_TARGET <= HWY_AVX3
  asm("vpdpbusd %2, %1, %0" : "+v"(sums.raw) : "v"(a.raw), "v"(b.raw));
#else
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums.raw) : "x"(a.raw), "x"(b.raw));
#endif
  return sums;
}

inline bool has_quad_products() {
#if HWY_ARCH_ARM
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#else
  static const bool has = [] {
    constexpr bool kIsWide = HWY_TARGET <= HWY_AVX3;
    unsigned eax = 0;
    unsigned ebx = 0;
    unsigned ecx = 0;
    unsigned edx = 0;
    __get_cpuid_count(7, kIsWide ? 0 : 1, &eax, &ebx, &ecx, &edx);
    return (kIsWide ? ecx & bit_AVX512VNNI : eax & bit_AVXVNNI) != 0;
  }();
  return kMayHaveQuadProducts && has;
#endif
}

}  // namespace tare::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
