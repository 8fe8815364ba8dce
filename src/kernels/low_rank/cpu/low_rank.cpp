// Low-rank updates on the CPU. A task takes a few rows of one adapter through both factors.
#include "kernels/low_rank/low_rank.h"

#include <algorithm>
#include <vector>

#include "device/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/low_rank/cpu/low_rank.cpp"
#include <hwy/foreach_target.h>

#include "core/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tare::HWY_NAMESPACE {
namespace {

constexpr int kBlock = PackedUpdate::kBlock;
constexpr int kRanks = PackedUpdate::kRanks;
constexpr int kUpdateRows = kRegisters / 2 / kRanks;
constexpr int kFactorsAhead = 2048;

HWY_INLINE Floats load_factors(const float* from) { return load(from); }

HWY_INLINE Floats load_factors(const BFloat16* from) {
  const hn::Rebind<uint16_t, hn::ScalableTag<float>> halves;
  return hn::BitCast(kFloats,
                     hn::ShiftLeft<16>(hn::PromoteTo(kWords, hn::Load(halves, &from->bits))));
}

template <int Count, class T>
void multiply_down(const LowRankCall& call, const PackedUpdate& update, int top) {
  const T* down = static_cast<const T*>(update.down);
  for (int first = 0; first < update.rank; first += kRanks) {
    Floats sums[Count * kRanks];
    for (Floats& sum : sums) sum = splat(0);
    for (int left = 0; left < update.columns; left += kBlock, down += kRanks * kBlock) {
      prefetch(down, kFactorsAhead, kRanks * kBlock * sizeof(T));
      for (int lane = 0; lane < kBlock; lane += kLanes) {
#pragma GCC unroll 16
        for (int i = 0; i < Count * kRanks; ++i) {
          sums[i] = hn::MulAdd(load_factors(down + i % kRanks * kBlock + lane),
                               load(call.x.row(top + i / kRanks) + left + lane), sums[i]);
        }
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < Count * kRanks; ++i) {
      call.inner.row(top + i / kRanks)[update.inner + first + i % kRanks] =
          sum_of(sums[i]) * update.scale;
    }
  }
}

template <int Count, class T>
void multiply_up(const LowRankCall& call, const PackedUpdate& update, int top) {
  const float* inner = call.inner.row(top) + update.inner;
  for (int first = 0; first < update.rows; first += kLanes) {
    const T* up = static_cast<const T*>(update.up) + update.up_index(first, 0);
    Floats sums[Count];
    for (Floats& sum : sums) sum = splat(0);
    for (int k = 0; k < update.rank; ++k, up += kBlock) {
      prefetch(up, kFactorsAhead, 1);
#pragma GCC unroll 4
      for (int row = 0; row < Count; ++row) {
        sums[row] =
            hn::MulAdd(load_factors(up), splat(inner[row * call.inner.stride + k]), sums[row]);
      }
    }
    const int count = std::min(kLanes, update.rows - first);
#pragma GCC unroll 4
    for (int row = 0; row < Count; ++row) {
      float* to = call.out.row(top + row) + update.first + int64_t{first} * update.step;
      if (update.step == 1) {
        store(sums[row], to, count);
        continue;
      }
      float lanes[kLanes];
      store(sums[row], lanes);
      for (int64_t i = 0; i < count; ++i) to[i * update.step] = lanes[i];
    }
  }
}

template <int Count, class T>
void apply_update(const LowRankCall& call, const PackedUpdate& update, int top, int count) {
  if constexpr (Count > 1) {
    if (count < Count) return apply_update<Count - 1, T>(call, update, top, count);
  }
  multiply_down<Count, T>(call, update, top);
  multiply_up<Count, T>(call, update, top);
}

}  // namespace

void low_rank(dev::Cpu& device, const LowRankCall& call) {
  std::vector<int> tops;
  for (int row = 0; row < call.x.count; ++row) {
    const bool joins = row > 0 && call.adapters[row] == call.adapters[row - 1];
    if (!joins || row - tops.back() == kUpdateRows) tops.push_back(row);
  }
  tops.push_back(call.x.count);
  device.pool.run(static_cast<int>(tops.size()) - 1, [&](int task, int) HWY_ATTR {
    const int top = tops[task];
    const int count = tops[task + 1] - top;
    for (int row = top; row < top + count; ++row)
      std::fill_n(call.out.row(row), call.out.width, 0.F);
    for (const PackedUpdate& update : call.updates_of(top)) {
      (update.dtype == DType::kBF16 ? apply_update<kUpdateRows, BFloat16>
                                    : apply_update<kUpdateRows, float>)(call, update, top, count);
    }
  });
}

}  // namespace tare::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE

namespace tare {

HWY_EXPORT(low_rank);

void cpu::low_rank(dev::Cpu& device, const LowRankCall& call) {
  TARE_DISPATCH(low_rank)(device, call);
}

}  // namespace tare
#endif
