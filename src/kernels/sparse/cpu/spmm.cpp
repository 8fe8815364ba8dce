// SpMM on the CPU. A row's sums stay in registers, the rows that later entries name are prefetched,
// and a large result is written past the caches.
#include "kernels/sparse/spmm.h"

#include <cmath>

#include "device/dispatch.h"
#include "kernels/sparse/cpu/tasks.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/sparse/cpu/spmm.cpp"
#include <hwy/foreach_target.h>

#include "kernels/sparse/cpu/features-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tare::HWY_NAMESPACE {
namespace {

using csr::Aggregation;

/// Rows of fewer bytes in all stay in the second-level cache, where prefetching only costs.
constexpr int64_t kNearBytes = 512 << 10;
/// A result of more bytes would only push the rows that are gathered out of the caches.
constexpr int64_t kStreamedBytes = 8 << 20;

/// Consecutive pieces, with their entries' columns and values as plain arrays.
template <class T>
struct Run {
  const csr::SpmmCall& call;
  std::span<const csr::Piece> pieces;
  const int32_t* columns;
  const csr::SumOf<T>* values;  ///< Null if all are 1, which is only for sums.
};

/// Takes the run through `Vectors` vectors of features, from column `first` on. With no vectors, it
/// takes the last few features.
template <class T, Aggregation How, int Vectors, bool HasValues>
HWY_NOINLINE void aggregate(const Run<T>& run, int first) {
  using Lanes = FeatureLanes<T>;
  using Sum = typename Lanes::Sum;
  using Vector = typename Lanes::Vector;
  constexpr auto kTag = Lanes::kTag;
  constexpr int kVectors = std::max(Vectors, 1);
  // Narrow rows take turns among several sums, as each addition must wait for the last.
  constexpr int kChains = kVectors < 4 ? 2 : 1;
  constexpr int kBytes = kVectors * Lanes::kCount * sizeof(T);
  constexpr int kAhead = std::clamp(4096 / kBytes, 8, csr::kColumnsAhead / 2);

  const csr::SpmmCall& call = run.call;
  const Rows x = call.x.moved(first);
  const Rows out = call.out.moved(first);
  const int32_t* columns = run.columns;
  const Sum* values = run.values;
  const int count = call.x.width - first;
  const bool is_mean = call.aggregation == Aggregation::kMean;
  const bool is_far = call.x.bytes() > kNearBytes;
  const bool is_streamed =
      call.out.bytes() > kStreamedBytes && kBytes % kCacheLine == 0 &&
      (std::bit_cast<uintptr_t>(out.data) | out.stride * sizeof(T)) % kCacheLine == 0;
  const int skew = (std::bit_cast<uintptr_t>(x.data) | x.stride * sizeof(T)) % kCacheLine;
  const auto load_from = [&](const Rows& all, const T* row, int vector) TARE_SIMD_LAMBDA {
    if constexpr (Vectors == 0) return Lanes::load_some(row, count, Lanes::end_of(all));
    return Lanes::load(row + vector * Lanes::kCount);
  };
  const auto combine = [](Vector a, Vector b) TARE_SIMD_LAMBDA {
    if constexpr (How != Aggregation::kMax) return hn::Add(a, b);
    return hn::IfThenElse(hn::Or(hn::Gt(a, b), hn::IsNaN(a)), a, b);
  };

  const int base = run.pieces.front().begin;
  for (const csr::Piece piece : run.pieces) {
    Vector sums[kChains][kVectors];
    [[maybe_unused]] Vector own[kVectors];
    for (int v = 0; v < kVectors; ++v) {
      const Sum start = How == Aggregation::kMax && piece.size() > 0 ? -INFINITY : 0;
      for (auto& chain : sums) chain[v] = hn::Set(kTag, start);
      if constexpr (How > Aggregation::kMax) {
        own[v] = load_from(call.own, call.own.row<T>(piece.row) + first, v);
      }
    }
    const auto take = [&](int entry, Vector* chain) TARE_SIMD_LAMBDA {
      if (is_far) {
        const T* later = x.row<T>(columns[entry + kAhead]);
        prefetch(later, 0, kBytes);
        if (skew != 0) prefetch(later, kBytes - 1, 1);
      }
      const T* row = x.row<T>(columns[entry]);
      const Vector value = hn::Set(kTag, HasValues ? values[entry] : 1);
#pragma GCC unroll 16
      for (int v = 0; v < kVectors; ++v) {
        const Vector gathered = load_from(call.x, row, v);
        if constexpr (How == Aggregation::kSum) {
          chain[v] =
              HasValues ? hn::MulAdd(value, gathered, chain[v]) : hn::Add(gathered, chain[v]);
        } else if constexpr (How == Aggregation::kMax) {
          chain[v] = combine(hn::Mul(value, gathered), chain[v]);
        } else if constexpr (How == Aggregation::kTies) {
          const auto ties = hn::Eq(hn::Mul(value, gathered), own[v]);
          chain[v] = hn::Add(chain[v], hn::IfThenElseZero(ties, hn::Set(kTag, 1)));
        } else {
          const Vector share =
              load_from(call.shares, call.shares.row<T>(columns[entry]) + first, v);
          const auto wins = hn::Eq(hn::Mul(value, own[v]), gathered);
          chain[v] = hn::Add(chain[v], hn::IfThenElseZero(wins, hn::Mul(value, share)));
        }
      }
    };
    int entry = piece.begin - base;
    const int end = piece.end - base;
    for (; entry + kChains <= end; entry += kChains) {
#pragma GCC unroll 2
      for (int chain = 0; chain < kChains; ++chain) take(entry + chain, sums[chain]);
    }
    if (kChains > 1 && entry < end) take(entry, sums[0]);

#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) {
      Vector sum = kChains > 1 ? combine(sums[0][v], sums[kChains - 1][v]) : sums[0][v];
      const int at = v * Lanes::kCount;
      if (HWY_UNLIKELY(!piece.is_whole())) {  // A slot has room for whole vectors.
        hn::StoreU(sum, kTag, call.partial.row<Sum>(piece.slot) + first + at);
        continue;
      }
      if (is_mean) sum = hn::Div(sum, hn::Set(kTag, static_cast<Sum>(std::max(piece.size(), 1))));
      T* to = out.row<T>(piece.row) + at;
      if constexpr (Vectors == 0) {
        Lanes::store_some(sum, to, count);
      } else if constexpr (std::is_same_v<T, Sum>) {
        is_streamed ? hn::Stream(sum, kTag, to) : Lanes::store(sum, to);
      } else {
        Lanes::store(sum, to);
      }
    }
  }
  if (is_streamed) hwy::FlushStream();
}

/// Takes all features, in passes of `Vectors` vectors and then of fewer.
template <class T, Aggregation How, int Vectors, bool HasValues = true>
void aggregate_from(const Run<T>& run, int first) {
  constexpr int kStep = Vectors * FeatureLanes<T>::kCount;
  if constexpr (Vectors == 0) {
    if (first < run.call.x.width) aggregate<T, How, 0, HasValues>(run, first);
  } else {
    for (; first + kStep <= run.call.x.width; first += kStep) {
      aggregate<T, How, Vectors, HasValues>(run, first);
    }
    aggregate_from<T, How, Vectors / (How == Aggregation::kSum ? 2 : 4), HasValues>(run, first);
  }
}

template <class T>
void take_pieces(dev::Cpu& cpu, const csr::SpmmCall& call, std::span<const csr::Piece> pieces,
                 int worker) {
  using Sum = csr::SumOf<T>;
  const int begin = pieces.front().begin;
  const int entries = pieces.back().end - begin;
  const bool is_sum = call.aggregation <= Aggregation::kMean;
  float* scratch = cpu.scratch(worker, 3 * int64_t{entries} + csr::kColumnsAhead);
  Run<T> run{call, pieces, nullptr, nullptr};
  if (call.a.wide_columns != nullptr) {
    run.columns = call.a.wide_columns + begin;
  } else {
    auto* columns = reinterpret_cast<int32_t*>(scratch + 2 * int64_t{entries});
    std::copy_n(call.a.narrow_columns + begin, entries + csr::kColumnsAhead, columns);
    run.columns = columns;
  }
  const csr::Values given = call.values;
  if (given.data != nullptr && given.positions == nullptr &&
      given.dtype == csr::sum_type(call.x.dtype)) {
    run.values = static_cast<const Sum*>(given.data) + begin;
  } else if (given.data != nullptr || !is_sum) {
    auto* values = reinterpret_cast<Sum*>(scratch);
    for (int entry = 0; entry < entries; ++entry) values[entry] = given.at<Sum>(begin + entry);
    run.values = values;
  }

  constexpr int kWidest = kRegisters / 2;
  if (run.values == nullptr) return aggregate_from<T, Aggregation::kSum, kWidest, false>(run, 0);
  if (is_sum) return aggregate_from<T, Aggregation::kSum, kWidest>(run, 0);
  if (call.aggregation == Aggregation::kMax) return aggregate_from<T, Aggregation::kMax, 4>(run, 0);
  if constexpr (std::is_same_v<T, Sum>) {
    if (call.aggregation == Aggregation::kTies)
      return aggregate_from<T, Aggregation::kTies, 4>(run, 0);
    aggregate_from<T, Aggregation::kWinners, 4>(run, 0);
  }
}

}  // namespace

void spmm(dev::Cpu& cpu, const csr::SpmmCall& call) {
  const auto take = call.x.dtype == DType::kBF16  ? take_pieces<BFloat16>
                    : call.x.dtype == DType::kF64 ? take_pieces<double>
                                                  : take_pieces<float>;
  csr::run_balanced(cpu, call.a, call.x.width,
                    std::bind_front(take, std::ref(cpu), std::cref(call)));
}

}  // namespace tare::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE

namespace tare {

HWY_EXPORT(spmm);

void cpu::spmm(dev::Cpu& device, const csr::SpmmCall& call) { TARE_DISPATCH(spmm)(device, call); }

}  // namespace tare
#endif
