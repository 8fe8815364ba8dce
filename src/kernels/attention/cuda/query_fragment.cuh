// A warp's sixteen queries in prefill attention: their products with tiles, and their softmax.
#pragma once

#include "device/wgmma.cuh"
#include "kernels/attention/cuda/kv_tiles.cuh"
#include "kernels/attention/cuda/softmax.cuh"

namespace tare::cuda {

/// Adds a * b^T to the sums, or sets them to it, for b in the squares from `square` on, which are
/// [column / 32][row]. With Wgmma this only starts the product.
template <class T, bool Wgmma, bool Adds, int Groups, int Steps>
__device__ __forceinline__ void multiply_squares(float (&sums)[Groups][4], const uint4 (&a)[Steps],
                                                 int square) {
  constexpr int kGroupBytes = 8 * kSquareRowBytes;
  if constexpr (Wgmma) {
    const uint64_t first =
        wgmma_descriptor(shared_address(fragment_in(square, 0, 0)), kGroupBytes, Swizzle::k64Bytes);
    wgmma<T, Adds>(sums, a[0], first);
#pragma unroll
    for (int step = 1; step < Steps; ++step) {
      wgmma<T>(sums, a[step], first + (step / 2 * Groups * kGroupBytes + step % 2 * 32) / 16);
    }
  } else {
    const uint4* own = fragment_in(square, lane_id() % 8, lane_id() / 8);
#pragma unroll
    for (int i = 0; i < 4 * Groups && !Adds; ++i) sums[i / 4][i % 4] = 0;
#pragma unroll
    for (int i = 0; i < Steps / 2 * Groups; ++i) {
      const uint4 words = load_matrices(own + i * kGroupBytes / 16);
      mma<T>(sums[i % Groups], a[i / Groups * 2], {words.x, words.y});
      mma<T>(sums[i % Groups], a[i / Groups * 2 + 1], {words.z, words.w});
    }
  }
}

/// Lane l has a share of query l / 4 (half 0) and of the one 8 further on (half 1). Of every eight
/// columns it has l % 4 * 2 and the next, as the tensor cores want.
template <class T, int HeadSize, bool Wgmma>
class QueryFragment {
  using Tile = KvTile<HeadSize>;

 public:
  /// The head's size is even.
  __device__ __forceinline__ void set_query(int half, const T* query, int size, int position) {
    const int own = lane_id() % 4 * 2;
    const auto* pairs = reinterpret_cast<const uint32_t*>(query + own);
    const auto pair = [&](int first) { return first < size - own ? pairs[first / 2] : 0; };
#pragma unroll
    for (int step = 0; step < HeadSize / 16; ++step) {
      (half == 0 ? queries_[step].x : queries_[step].y) = pair(16 * step);
      (half == 0 ? queries_[step].z : queries_[step].w) = pair(16 * step + 8);
    }
    positions_[half] = position;
  }

  /// Finds the scores of one tile's keys, and sums the values of the tile before. Both are complete
  /// on return, so the tiles' memory is free. With Wgmma, a warpgroup calls this together.
  template <bool HasKeys, bool HasValues>
  __device__ __forceinline__ void multiply(int keys, int values) {
    if constexpr (Wgmma) {
      pin<HasKeys, HasValues>();
      wgmma_fence();
    }
    if constexpr (HasValues) multiply_squares<T, Wgmma, true>(sums_, weights_, values);
    if constexpr (HasKeys) multiply_squares<T, Wgmma, false>(scores_, queries_, keys);
    if constexpr (Wgmma) {
      wgmma_commit();
      wgmma_wait<0>();
      pin<HasKeys, HasValues>();
    }
  }

  __device__ __forceinline__ void apply(const Cap& cap) {
#pragma unroll
    for (int i = 0; i < Tile::kTokens / 2; ++i) cap.apply(scores_[i / 4][i % 4]);
  }

  /// Hides what a query does not see. Of each page, a lane has eight tokens from l % 4 * 8 on.
  __device__ __forceinline__ void mask(int window, const TileVisit<Tile::kTokens>& visit) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int position = positions_[half];
      const bool visits = position >= visit.first_query && position < visit.end_query;
      const int first = first_visible(position, window) - visit.start;
      const int last = visits ? position - visit.start : -1;
      const int own = lane_id() % 4 * 8;
#pragma unroll
      for (int i = 0; i < Tile::kTokens / 4; ++i) {
        const int token = i / 8 * kPageTokens + i % 8;
        if (token < first - own || token > last - own) scores_[i / 2][2 * half + i % 2] = -INFINITY;
      }
    }
  }

  /// Turns the scores into weights, and rescales what came before. A query that sees nothing of the
  /// tile keeps every bit.
  __device__ __forceinline__ void exponentiate(float scale) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float highest = -INFINITY;
#pragma unroll
      for (const auto& group : scores_) {
        highest = fmaxf(highest, fmaxf(group[2 * half], group[2 * half + 1]));
      }
      highest = fmaxf(peaks_[half], reduce_lanes<4>(highest, Max()) * scale);
      const float keep = power_of_2(peaks_[half] - highest);
      peaks_[half] = highest;
      masses_[half] *= keep;
#pragma unroll
      for (int group = 0; group < Tile::kTokens / 8; ++group) {
        const float low = power_of_2(fmaf(scores_[group][2 * half], scale, -highest));
        const float high = power_of_2(fmaf(scores_[group][2 * half + 1], scale, -highest));
        masses_[half] += low + high;
        uint4& step = weights_[group / 2];
        (group % 2 == 0 ? (half == 0 ? step.x : step.y) : (half == 0 ? step.z : step.w)) =
            narrow_pair<T>(low, high);
      }
#pragma unroll
      for (auto& group : sums_) {
        group[2 * half] *= keep;
        group[2 * half + 1] *= keep;
      }
    }
  }

  /// Writes the first `count` results of a query, an even number, from that column of `row` on.
  __device__ __forceinline__ void write(int half, const AttentionCall& call, int row, int column,
                                        int count) const {
    const Rows& out = call.out;
    const float sunk =
        count > 0 ? sink_weight(call, column / call.keys.head_size, peaks_[half]) : 0;
    const float scale = 1 / (reduce_lanes<4>(masses_[half], Sum()) + sunk);
    const int own = lane_id() % 4 * 2;
    const auto write_as = [&](auto* to, const auto& pair) {
#pragma unroll
      for (int group = 0; group < Tile::kSlice / 8; ++group) {
        if (group * 8 >= count - own) continue;
        to[group * 4] = pair(sums_[group][2 * half] * scale, sums_[group][2 * half + 1] * scale);
      }
    };
    if (out.dtype == DType::kF32) {
      return write_as(reinterpret_cast<kv::Pair*>(out.row(row) + column + own),
                      [](float low, float high) {
                        return kv::Pair{{low, high}};
                      });
    }
    write_as(reinterpret_cast<uint32_t*>(out.row<T>(row) + column + own),
             [&](float low, float high) {
               return out.dtype == DType::kBF16 ? narrow_pair<BFloat16>(low, high)
                                                : narrow_pair<Float16>(low, high);
             });
  }

 private:
  template <bool HasKeys, bool HasValues>
  __device__ __forceinline__ void pin() {
    if constexpr (HasKeys) {
      pin_registers(scores_);
#pragma unroll
      for (uint4& step : queries_) pin_registers(step);
    }
    if constexpr (HasValues) {
      pin_registers(sums_);
#pragma unroll
      for (uint4& step : weights_) pin_registers(step);
    }
  }

  uint4 queries_[HeadSize / 16];
  uint4 weights_[Tile::kTokens / 16] = {};
  float scores_[Tile::kTokens / 8][4] = {};
  float sums_[Tile::kSlice / 8][4] = {};
  float peaks_[2] = {kNoPeak, kNoPeak};  ///< Of the scores, which are scaled for powers of two.
  float masses_[2] = {};                 ///< This lane's share of the weights' sum.
  int positions_[2];
};

}  // namespace tare::cuda
