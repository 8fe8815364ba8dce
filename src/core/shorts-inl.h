// Rows of floats as 16-bit integers, of which one instruction multiplies two columns.
#if defined(TARE_CORE_SHORTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TARE_CORE_SHORTS_INL_H
#undef TARE_CORE_SHORTS_INL_H
#else
#define TARE_CORE_SHORTS_INL_H
#endif

#include <cstring>

#include "core/dot-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tare::HWY_NAMESPACE {

/// Rounds a multiple of 32 floats to multiples of the unit that it returns, from -32767 to 32767.
/// The unit is not finite unless all the floats are.
HWY_INLINE float round_to_shorts(const float* row, int count, int16_t* into) {
  Ints largest = hn::Zero(kInts);  // As integers, NaNs lie above all other sizes.
  for (int i = 0; i < count; i += kLanes) {
    largest = hn::Max(largest, hn::BitCast(kInts, hn::Abs(load(row + i))));
  }
  const float peak = hn::GetLane(hn::BitCast(kFloats, hn::MaxOfLanes(kInts, largest)));
  const Floats inverse = splat(peak > 1e-32F ? INT16_MAX / peak : 0);
  const hn::Rebind<int16_t, hn::ScalableTag<int32_t>> shorts;
  for (int i = 0; i < count; i += kLanes) {
    const Ints rounded = hn::NearestInt(hn::Mul(load(row + i), inverse));
    hn::StoreU(hn::DemoteTo(shorts, rounded), shorts, into + i);
  }
  return peak * (1.0F / INT16_MAX);
}

/// Two neighbours, in every pair of lanes.
HWY_INLINE Shorts splat_pair(const int16_t* from) {
  float two = 0;  // Floats, unlike integers, are broadcast straight from memory.
  std::memcpy(&two, from, sizeof two);
  return hn::BitCast(kShorts, splat(two));
}

/// Has the value worked out as it is written. GCC would put off additions, for which it spills
/// every product, and fold masks together, for which it needs more constants.
HWY_INLINE void settle([[maybe_unused]] Ints& value) {
#if HWY_ARCH_X86
  auto raw = value.raw;  // An operand that is a member would stay in memory.
  asm("" : "+v"(raw));
  value.raw = raw;
#endif
}

}  // namespace tare::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
