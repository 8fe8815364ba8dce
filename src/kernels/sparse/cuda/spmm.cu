// SpMM on a GPU. A few lanes take a piece, and a slice of the features each. Block y has further
// features, so that one band of x at a time can stay in the second-level cache.
#include <cmath>

#include "kernels/sparse/cuda/slice.cuh"
#include "kernels/sparse/spmm.h"

namespace tare::cuda {
namespace {

using csr::Aggregation;

constexpr int kThreads = 128;
/// The rows that a lane has on their way at once.
constexpr int kDepth = 4;

template <class T, Aggregation How>
__global__ void __launch_bounds__(kThreads)
    aggregate(const __grid_constant__ csr::SpmmCall call, int lanes) {
  using Sum = csr::SumOf<T>;
  constexpr int kCount = Slice<T>::kCount;
  admit_next_kernel();
  wait_for_inputs();
  const int lane = lane_id() & (lanes - 1);
  const int leader = lane_id() - lane;
  const int64_t index = int64_t{blockIdx.x} * (kThreads / lanes) + thread_id() / lanes;
  const bool has_piece = index < call.a.piece_count;
  const csr::Piece piece = has_piece ? call.a.pieces[index] : csr::Piece{};
  const int at = (static_cast<int>(blockIdx.y) * lanes + lane) * kCount;
  const int count = has_piece ? call.x.width - at : 0;

  Sum sums[kCount];
#pragma unroll
  for (Sum& sum : sums) sum = How == Aggregation::kMax && piece.size() > 0 ? -INFINITY : 0;
  [[maybe_unused]] Slice<T> own;
  if constexpr (How > Aggregation::kMax)
    own = Slice<T>::load(call.own.row<T>(piece.row) + at, count);

  // The lanes fetch an entry each, a round ahead, and pass them round.
  int next_column = -1;
  Sum next_value = 0;
  const auto fetch = [&](int done) {
    const bool is_live = lane < piece.size() - done;
    next_column = is_live ? call.a.column(piece.begin + done + lane) : -1;
    next_value = is_live ? call.values.at<Sum>(piece.begin + done + lane) : 0;
  };
  fetch(0);
  const int longest = reduce_lanes(piece.size(), Max());
  for (int done = 0; done < longest; done += lanes) {
    const int my_column = next_column;
    const Sum my_value = next_value;
    fetch(done + lanes);
#pragma unroll 1
    for (int step = 0; step < lanes && done + step < longest; step += kDepth) {
      int columns[kDepth];
      Slice<T> rows[kDepth];
#pragma unroll
      for (int d = 0; d < kDepth; ++d) {
        columns[d] = __shfl_sync(kAllLanes, my_column, leader + step + d);
        if (columns[d] >= 0) rows[d] = Slice<T>::load(call.x.row<T>(columns[d]) + at, count);
      }
#pragma unroll
      for (int d = 0; d < kDepth; ++d) {
        const Sum value = __shfl_sync(kAllLanes, my_value, leader + step + d);
        if (columns[d] < 0) continue;
        [[maybe_unused]] Slice<T> shares;
        if constexpr (How == Aggregation::kWinners) {
          shares = Slice<T>::load(call.shares.row<T>(columns[d]) + at, count);
        }
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          if constexpr (How == Aggregation::kSum) sums[i] = fused(value, rows[d][i], sums[i]);
          if constexpr (How == Aggregation::kMax)
            sums[i] = csr::larger(value * rows[d][i], sums[i]);
          if constexpr (How == Aggregation::kTies) sums[i] += value * rows[d][i] == own[i] ? 1 : 0;
          if constexpr (How == Aggregation::kWinners) {
            sums[i] += value * own[i] == rows[d][i] ? value * shares[i] : 0;
          }
        }
      }
    }
  }
  if (count <= 0) return;
  if (!piece.is_whole()) return Slice<T>::keep(sums, call.partial.row<Sum>(piece.slot) + at, count);
  if (call.aggregation == Aggregation::kMean && piece.size() > 0) {
#pragma unroll
    for (Sum& sum : sums) sum /= static_cast<Sum>(piece.size());
  }
  Slice<T>::store(sums, call.out.row<T>(piece.row) + at, count);
}

template <class T>
auto kernel_for(Aggregation how) {
  if constexpr (!std::is_same_v<T, BFloat16>) {
    if (how == Aggregation::kTies) return aggregate<T, Aggregation::kTies>;
    if (how == Aggregation::kWinners) return aggregate<T, Aggregation::kWinners>;
  }
  return how == Aggregation::kMax ? aggregate<T, Aggregation::kMax>
                                  : aggregate<T, Aggregation::kSum>;
}

}  // namespace

void spmm(dev::Cuda& device, const csr::SpmmCall& call) {
  if (call.a.piece_count == 0 || call.x.width == 0) return;
  csr::with_feature_type(call.x.dtype, [&]<class T>(T) {
    const int lanes = std::max(Slice<T>::lanes_for(call.x.width), kDepth);
    const dim3 blocks(ceil_div(call.a.piece_count, kThreads / lanes),
                      ceil_div(call.x.width, lanes * Slice<T>::kCount));
    launch(device.gpu, kernel_for<T>(call.aggregation), blocks, kThreads, 0, call, lanes);
  });
}

}  // namespace tare::cuda
