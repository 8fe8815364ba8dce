// The GPU's matmul, generic over formats.
#pragma once

#include <algorithm>

#include "kernels/cuda/epilogue.cuh"
#include "kernels/cuda/operands.cuh"

namespace tare::cuda {

constexpr int kMaxMatmulWarps = 16;
/// Floats between a warp's sums for consecutive rows of x. The spare ones avoid bank conflicts.
constexpr int kSumsStride = kTileRows + 4;

/// A block's share of the product: one or two strips, by up to 8 * Batches rows of x. With two, it
/// reads x half as often, and has twice the registers for each thread.
template <class Matrix, int Strips, int Batches>
struct Block {
  using Format = Matrix;
  using Element = typename Format::Element;
  using Operands = std::conditional_t<(Batches > 2), StagedOperands<Element, Batches>,
                                      DirectOperands<Element, Batches>>;
  static constexpr int kStrips = Strips;
  static constexpr int kBatches = Batches;
  static constexpr int kRows = Batches * kBatchRows;
  static constexpr int kMostWarps = kMaxMatmulWarps / Strips;
  /// Only the smallest block has a prologue.
  static constexpr bool kNormalises = Batches == 1;
  static constexpr int kReadersBytes = Strips * Format::Reader::kSharedBytes;
  /// The shared memory of one warp: first its readers' and its operands', and then its sums.
  static constexpr int kWarpBytes =
      std::max<int>(kReadersBytes + Operands::kSharedBytes, kRows* kSumsStride * sizeof(float));
  static_assert(Strips <= 2 && kReadersBytes % 16 == 0);
};

template <class T, int Count>
struct EachStrip {
  T of[Count];
};

template <int Strips, class Make>
__device__ __forceinline__ auto for_each_strip(const Make& make) {
  if constexpr (Strips == 1) {
    return EachStrip<decltype(make(0)), 1>{{make(0)}};
  } else {
    return EachStrip<decltype(make(0)), 2>{{make(0), make(1)}};
  }
}

/// Adds the warps' sums over one strip, in order, and hands them to the epilogue.
template <class Block>
__device__ __forceinline__ void finish_strip(const MatmulCall& call,
                                             const KeptShare<Block::kRows>& share, int which,
                                             const float (&sums)[2][Block::kBatches][4]) {
  constexpr int kWarpFloats = Block::kWarpBytes / sizeof(float);
  auto* all = reinterpret_cast<float*>(dynamic_shared());
#pragma unroll
  for (int i = 0; i < Block::kRows; ++i) {
    const int row = i / 8 * kBatchRows + lane_id() % 4 * 2 + i % 2;
    all[warp_id() * kWarpFloats + row * kSumsStride + i % 8 / 2 * 8 + lane_id() / 4] =
        sums[i / 4 % 2][i / 8][i % 4];
  }
  __syncthreads();
  const int span = call.gate == Activation::kNone ? kTileRows : kTileRows / 2;
  for (int i = thread_id(); i < share.count * span; i += block_threads()) {
    const int column = (share.first_strip + which) * span + i % span;
    if (column >= call.out.width) continue;
    finish(call, share.rows[i / span].out, column, [&](int product) {
      const float* of_warp = all + (i / span * kSumsStride + product % kTileRows);
      float sum = 0;
#pragma unroll 1
      for (int warp = 0; warp < block_warps(); ++warp) sum += of_warp[warp * kWarpFloats];
      return sum;
    });
  }
}

/// Each warp takes a fixed segment of the columns, and their sums are added in order. So a result
/// depends on the number of warps, and on neither the format, the block nor the other rows.
template <class Block>
__global__ void __launch_bounds__(Block::kMostWarps* kWarp)
    multiply(typename Block::Format::View matrix, const __grid_constant__ MatmulCall call,
             Grouping grouping) {
  using T = typename Block::Element;
  using Reader = typename Block::Format::Reader;
  constexpr int kStrips = Block::kStrips;
  __shared__ KeptShare<Block::kRows> kept;
  admit_next_kernel();
  if (call.routing.is_set()) wait_for_inputs();
  const Share share = find_share<kStrips, Block::kRows>(matrix.shape, call, grouping);
  if (share.count == 0) return;
  const int first_tile = matrix.shape.across() * warp_id() / block_warps();
  const int end_tile = matrix.shape.across() * (warp_id() + 1) / block_warps();
  const bool normalises = Block::kNormalises && call.norm.weights != nullptr;

  // Unless a routing chooses them, weights are on their way while the kernels before this finish.
  std::byte* shared = dynamic_shared() + warp_id() * Block::kWarpBytes;
  auto readers = for_each_strip<kStrips>([&](int i) {
    return Reader(matrix,
                  min(share.strips_before + share.first_strip + i, matrix.shape.strips() - 1),
                  first_tile, shared + i * Reader::kSharedBytes);
  });
  auto next = for_each_strip<kStrips>([&](int i) { return readers.of[i].fetch(); });
  if (normalises) prefetch_weights(call.norm.weights, call.x.width);
  kept.keep(share);
  wait_for_inputs();

  Rows x = call.x;
  if (normalises) {
    x = {dynamic_shared() + block_warps() * Block::kWarpBytes, kDTypeOf<T>, share.count, x.width,
         matrix.shape.stride()};
    normalise_columns<T>(call.x, kept.rows, call.norm, first_tile * kTileColumns,
                         end_tile * kTileColumns, x);
  }

  float sums[kStrips][2][Block::kBatches][4] = {};
  typename Block::Operands operands(x, kept.rows, first_tile, shared + Block::kReadersBytes);
  for (int tile = first_tile; tile < end_tile; ++tile) {
    const bool is_last = tile + 1 == end_tile;
    operands.advance(is_last);
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
      const auto loaded = next.of[i];
      if (!is_last) next.of[i] = readers.of[i].fetch();
      readers.of[i].decode(loaded, [&](int chunk, const auto& upper, const auto& lower) {
#pragma unroll
        for (int batch = 0; batch < Block::kBatches; ++batch) {
          multiply_add(sums[i][chunk / 2][batch], upper, lower, operands.octet(batch, chunk % 2));
        }
      });
    }
  }

  __syncwarp();
#pragma unroll
  for (int i = 0; i < kStrips; ++i) {
    if (i > 0) __syncthreads();
    finish_strip<Block>(call, kept, i, sums[i]);
  }
}

}  // namespace tare::cuda
