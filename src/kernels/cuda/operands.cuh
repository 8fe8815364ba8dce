// The ways in which a matmul's warp gets x, a tile at a time. Each is a cursor:
//   advance(is_last)        moves to the next tile, the first included
//   octet(batch, half)      this lane's share of that batch of rows, in that half of the tile
#pragma once

#include "formats/tile.cuh"
#include "kernels/cuda/groups.cuh"
#include "kernels/cuda/share.cuh"

namespace tare::cuda {

/// Rows of x in one operand of the tensor cores.
constexpr int kBatchRows = 8;

/// Straight into registers, which is quickest while there are few rows.
template <class T, int Batches>
class DirectOperands {
 public:
  static constexpr int kSharedBytes = 0;

  __device__ __forceinline__ DirectOperands(const Rows& x, const RowPair* rows, int first_tile,
                                            std::byte* /*shared*/) {
#pragma unroll
    for (int batch = 0; batch < Batches; ++batch) {
      next_[batch] = x.row<T>(rows[batch * kBatchRows + lane_id() / 4].x) +
                     (first_tile * kTileColumns + column_in_tile(0));
    }
  }

  __device__ __forceinline__ void advance(bool /*is_last*/) {
#pragma unroll
    for (int batch = 0; batch < Batches; ++batch) {
      held_[2 * batch] = load_octet(next_[batch]);
      held_[2 * batch + 1] = load_octet(next_[batch] + kTileColumns / 2);
      next_[batch] += kTileColumns;
    }
  }

  [[nodiscard]] __device__ __forceinline__ Octet<T> octet(int batch, int half) const {
    return held_[2 * batch + half];
  }

 private:
  const T* next_[Batches];
  Octet<T> held_[2 * Batches];
};

/// Through shared memory, a tile ahead, so that many rows cost neither registers nor waiting. Each
/// lane reads back only what it copied, so no lane waits for another.
template <class T, int Batches>
class StagedOperands {
 public:
  static constexpr int kTileOctets = 2 * Batches * kWarp;
  static constexpr int kSharedBytes = 2 * kTileOctets * sizeof(Octet<T>);
  static_assert(sizeof(Octet<T>) == 16);

  __device__ __forceinline__ StagedOperands(const Rows& x, const RowPair* rows, int first_tile,
                                            std::byte* shared)
      : next_(x.row<T>(0) + first_tile * kTileColumns),
        stride_(x.stride),
        rows_(rows),
        stages_(reinterpret_cast<Octet<T>*>(shared) + lane_id()) {
    stage();
    commit_copies();
  }

  __device__ __forceinline__ void advance(bool is_last) {
    current_ ^= kTileOctets;
    if (!is_last) stage();
    commit_copies();
    wait_for_copies<1>();
  }

  [[nodiscard]] __device__ __forceinline__ Octet<T> octet(int batch, int half) const {
    return bit_cast<Octet<T>>(load_shared(&stages_[current_ + (2 * batch + half) * kWarp]));
  }

 private:
  __device__ __forceinline__ void stage() {
#pragma unroll 2
    for (int i = 0; i < 2 * Batches; ++i) {
      const int row = rows_[i / 2 * kBatchRows + lane_id() / 4].x;
      copy_async(&stages_[(current_ ^ kTileOctets) + i * kWarp],
                 next_ + row * stride_ + column_in_tile(i));
    }
    next_ += kTileColumns;
  }

  const T* next_;
  int64_t stride_;
  const RowPair* rows_;
  Octet<T>* stages_;
  int current_ = kTileOctets;
};

/// The prologue. A block normalises its rows of x into `normalised`, which they then stand for.
/// Each warp writes only the columns that it will read, from `first` up to `end`.
template <class T>
__device__ __forceinline__ void normalise_columns(const Rows& x, RowPair* rows, RowNorm norm,
                                                  int first, int end, const Rows& normalised) {
  for (int row = 0; row < normalised.count; ++row) {
    const float* from = x.row(rows[row].x);
    const float factor = norm_factor(from, x.width, norm.epsilon);
#pragma unroll 8
    for (int i = first + lane_id(); i < end; i += kWarp) {
      normalised.row<T>(row)[i] = narrow<T>(i < x.width ? from[i] * factor * norm.weights[i] : 0);
    }
  }
  // All threads met in norm_factor after they last read these.
  if (thread_id() < kBatchRows) rows[thread_id()].x = min(thread_id(), normalised.count - 1);
  __syncthreads();
}

}  // namespace tare::cuda
