// Highway's vectors as Tare uses them. Like every -inl.h file, this one is compiled once a target.
#if defined(TARE_CORE_SIMD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TARE_CORE_SIMD_INL_H
#undef TARE_CORE_SIMD_INL_H
#else
#define TARE_CORE_SIMD_INL_H
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <algorithm>
#include <cstdint>

// Marks a lambda that must dissolve into its caller, so that its vectors stay in registers.
#define TARE_SIMD_LAMBDA HWY_ATTR __attribute__((always_inline))

HWY_BEFORE_NAMESPACE();
namespace tare::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<float> kFloats;
constexpr hn::ScalableTag<uint32_t> kWords;
constexpr hn::ScalableTag<uint8_t> kBytes;
using Floats = hn::Vec<hn::ScalableTag<float>>;
using Bytes = hn::Vec<hn::ScalableTag<uint8_t>>;

constexpr int kLanes = hn::MaxLanes(kFloats);
constexpr int kVectorBytes = 4 * kLanes;
constexpr int kRegisters = HWY_ARCH_X86 && kLanes < 16 ? 16 : 32;
static_assert(kLanes == 4 || kLanes == 8 || kLanes == 16, "layouts need 128 to 512 fixed bits");

HWY_INLINE Floats splat(float value) { return hn::Set(kFloats, value); }

HWY_INLINE float sum_of(Floats values) { return hn::GetLane(hn::SumOfLanes(kFloats, values)); }

HWY_INLINE float max_of(Floats values) { return hn::GetLane(hn::MaxOfLanes(kFloats, values)); }

/// Reads min(count, kLanes) floats. Any other lanes are `filler`.
HWY_INLINE Floats load(const float* from, int count = kLanes, float filler = 0) {
  if (HWY_LIKELY(count >= kLanes)) return hn::LoadU(kFloats, from);
  float lanes[kLanes];
  std::fill(std::copy_n(from, count, lanes), lanes + kLanes, filler);
  return hn::LoadU(kFloats, lanes);
}

/// Writes min(count, kLanes) floats.
HWY_INLINE void store(Floats values, float* to, int count = kLanes) {
  if (HWY_LIKELY(count >= kLanes)) return hn::StoreU(values, kFloats, to);
  float lanes[kLanes];
  hn::StoreU(values, kFloats, lanes);
  std::copy_n(lanes, count, to);
}

constexpr int kCacheLine = 64;
/// How far ahead in each plane weights are asked for.
constexpr int kPrefetchBytes = kLanes == 16 ? 2048 : 1024;

/// Asks for memory that will be read soon. It need not exist.
HWY_INLINE void prefetch(const void* base, int64_t offset, int bytes) {
  for (int line = 0; line < bytes; line += kCacheLine) {
    __builtin_prefetch(static_cast<const char*>(base) + offset + line);
  }
}

}  // namespace tare::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
