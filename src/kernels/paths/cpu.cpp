// A thread takes a tile, and holds a vertex's distances from all its sources in registers.
#include <cmath>

#include "device/dispatch.h"
#include "kernels/paths/sweep.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/paths/cpu.cpp"
#include <hwy/foreach_target.h>

#include "core/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tare::HWY_NAMESPACE {
namespace {

using paths::kSources;

template <class T>
struct PathTile {
  static constexpr hn::ScalableTag<T> kTag{};
  static constexpr int kCount = hn::MaxLanes(kTag);
  static constexpr int kVectors = kSources / kCount;

  T* distances;
  const int32_t* sources;
  int vertices;

  [[nodiscard]] T* of(int v) const { return distances + int64_t{v} * kSources; }

  void begin() const {
    std::fill(of(0), of(vertices), INFINITY);
    for (int i = 0; i < kSources; ++i) of(sources[i])[i] = 0;
  }

  void push(int v, const paths::Arcs& arcs) const {
    auto least = hn::Load(kTag, of(v));
    for (int i = kCount; i < kSources; i += kCount)
      least = hn::Min(least, hn::Load(kTag, of(v) + i));
    if (hn::AllTrue(kTag, hn::IsInf(least))) return;
    for (int arc = arcs.starts[v]; arc < arcs.starts[v + 1]; ++arc) {
      const auto weight = hn::Set(kTag, static_cast<const T*>(arcs.weights)[arc]);
      T* to = of(arcs.ends[arc]);
      for (int i = 0; i < kSources; i += kCount) {
        const auto through = hn::Add(hn::Load(kTag, of(v) + i), weight);
        hn::Store(hn::Min(hn::Load(kTag, to + i), through), kTag, to + i);
      }
    }
  }

  bool pull(int v, const paths::Arcs& arcs) const {  // NOLINT(modernize-use-nodiscard)
    hn::Vec<hn::ScalableTag<T>> least[kVectors];
    for (int i = 0; i < kVectors; ++i) least[i] = hn::Load(kTag, of(v) + i * kCount);
    for (int arc = arcs.starts[v]; arc < arcs.starts[v + 1]; ++arc) {
      const auto weight = hn::Set(kTag, static_cast<const T*>(arcs.weights)[arc]);
      const T* from = of(arcs.ends[arc]);
#pragma GCC unroll 16
      for (int i = 0; i < kVectors; ++i) {
        least[i] = hn::Min(least[i], hn::Add(hn::Load(kTag, from + i * kCount), weight));
      }
    }
    auto is_less = hn::FirstN(kTag, 0);
#pragma GCC unroll 16
    for (int i = 0; i < kVectors; ++i) {
      is_less = hn::Or(is_less, hn::Lt(least[i], hn::Load(kTag, of(v) + i * kCount)));
      hn::Store(least[i], kTag, of(v) + i * kCount);
    }
    return !hn::AllFalse(kTag, is_less);
  }
};

template <class T>
HWY_FLATTEN void sweep_tile(const paths::SweepCall& call, int index) {
  const int64_t first = int64_t{index} * kSources;
  PathTile<T> tile{static_cast<T*>(call.tiles) + first * call.vertices, call.sources + first,
                   call.vertices};
  const int sweeps = paths::sweep(tile, call);
  if (index == 0 && call.sweeps != nullptr) *call.sweeps = sweeps;
}

}  // namespace

void sweep_paths(dev::Cpu& cpu, const paths::SweepCall& call) {
  const auto take = call.dtype == DType::kF64 ? sweep_tile<double> : sweep_tile<float>;
  cpu.pool.run(call.tile_count, [&](int index, int) { take(call, index); });
}

}  // namespace tare::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE

namespace tare {

HWY_EXPORT(sweep_paths);

void cpu::sweep_paths(dev::Cpu& device, const paths::SweepCall& call) {
  TARE_DISPATCH(sweep_paths)(device, call);
}

}  // namespace tare
#endif
