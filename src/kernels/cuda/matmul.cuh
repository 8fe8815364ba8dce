// The GPU's kernels on matrices, generic over formats.
#pragma once

#include <algorithm>

#include "formats/tile.cuh"
#include "kernels/cuda/element.cuh"
#include "kernels/cuda/kernels.h"

namespace tare::cuda {

constexpr int kMaxMatmulWarps = 16;
/// Rows of x in one operand of the tensor cores.
constexpr int kBatchRows = 8;
/// Floats between a warp's sums for consecutive rows of x. The spare ones avoid bank conflicts.
constexpr int kSumsStride = kTileRows + 4;

/// The epilogue: writes one element of the output, given product(row of the matrix).
template <class Product>
__device__ __forceinline__ void finish(const MatmulCall& call, int row, int column,
                                       const Product& product) {
  const auto biased = [&](int i) {
    if (call.bf16_bias != nullptr) return product(i) + widen(call.bf16_bias[i]);
    return call.bias != nullptr ? product(i) + call.bias[i] : product(i);
  };
  float value = call.gate == Activation::kNone
                    ? biased(column)
                    : activate(call.gate, biased(2 * column)) * biased(2 * column + 1);
  if (call.residual.data != nullptr) value += call.residual.row(row)[column];
  store(call.out, row, column, value);
}

/// The shared memory of one warp: first its reader's, and then its sums.
template <class Format, int Batches>
constexpr int kWarpBytes =
    std::max(Format::Reader::kSharedBytes,
             Batches* kBatchRows* kSumsStride* static_cast<int>(sizeof(float)));

/// A block takes one strip and up to 8 * Batches rows of x. Each warp takes a fixed segment of the
/// columns, and their sums are added in order. So a result depends on the number of warps, and on
/// neither the format nor the other rows.
template <class Format, int Batches>
__global__ void __launch_bounds__(kMaxMatmulWarps* kWarp)
    multiply(typename Format::View matrix, MatmulCall call) {
  using T = typename Format::Element;
  constexpr int kRows = Batches * kBatchRows;
  admit_next_kernel();
  const int blocks_a_strip = ceil_div(call.x.count, kRows);
  const int strip = static_cast<int>(blockIdx.x) / blocks_a_strip;
  const int first_row = static_cast<int>(blockIdx.x) % blocks_a_strip * kRows;
  const int rows = min(kRows, call.x.count - first_row);
  const int first_tile = matrix.shape.across() * warp_id() / block_warps();
  const int tiles = matrix.shape.across() * (warp_id() + 1) / block_warps() - first_tile;

  // Weights are fixed, so they are on their way while the kernels before this one finish.
  std::byte* shared = dynamic_shared() + warp_id() * kWarpBytes<Format, Batches>;
  typename Format::Reader reader(matrix, strip, first_tile, shared);
  auto next = reader.fetch();
  wait_for_inputs();

  float sums[2][Batches][4] = {};
  const T* x = call.x.row<T>(first_row + lane_id() / 4) + first_tile * kTileColumns;
  for (int tile = 0; tile < tiles; ++tile, x += kTileColumns) {
    Octet<T> operands[Batches][2];
#pragma unroll
    for (int i = 0; i < 2 * Batches; ++i) {
      const int skipped = i / 2 * kBatchRows;
      operands[i / 2][i % 2] = skipped + lane_id() / 4 < rows
                                   ? load_octet(x + skipped * call.x.stride + column_in_tile(i))
                                   : Octet<T>{};
    }
    const auto loaded = next;
    if (tile + 1 < tiles) next = reader.fetch();
    reader.decode(loaded, [&](int chunk, const Octet<T>& upper, const Octet<T>& lower) {
#pragma unroll
      for (int batch = 0; batch < Batches; ++batch) {
        multiply_add(sums[chunk / 2][batch], upper, lower, operands[batch][chunk % 2]);
      }
    });
  }

#pragma unroll
  for (int i = 0; i < 8 * Batches; ++i) {
    const int batch = i / 8;
    const int row = batch * kBatchRows + lane_id() % 4 * 2 + i % 2;
    reinterpret_cast<float*>(shared)[row * kSumsStride + i % 8 / 2 * 8 + lane_id() / 4] =
        sums[i / 4 % 2][batch][i % 4];
  }
  __syncthreads();
  const int span = call.gate == Activation::kNone ? kTileRows : kTileRows / 2;
  for (int i = thread_id(); i < rows * span; i += block_threads()) {
    const int column = strip * span + i % span;
    if (column >= call.out.width) continue;
    finish(call, first_row + i / span, column, [&](int product) {
      const float* of_warp = reinterpret_cast<const float*>(dynamic_shared()) +
                             (i / span * kSumsStride + product % kTileRows);
      float sum = 0;
      for (int warp = 0; warp < block_warps(); ++warp) {
        sum += of_warp[warp * (kWarpBytes<Format, Batches> / sizeof(float))];
      }
      return sum;
    });
  }
}

constexpr int kUnpackWarps = 4;

/// Each warp decodes one tile of a strip, and calls use(row in the strip, column, octet).
template <class Format, class Use>
__device__ __forceinline__ void decode_tile(const typename Format::View& matrix, int strip,
                                            int tile, const Use& use) {
  using T = typename Format::Element;
  typename Format::Reader reader(matrix, strip, tile,
                                 dynamic_shared() + warp_id() * Format::Reader::kSharedBytes);
  const auto loaded = reader.fetch();
  wait_for_inputs();
  reader.decode(loaded, [&](int chunk, const Octet<T>& upper, const Octet<T>& lower) {
    use(row_in_tile(chunk), tile * kTileColumns + column_in_tile(chunk), upper);
    use(row_in_tile(chunk) + 8, tile * kTileColumns + column_in_tile(chunk), lower);
  });
}

/// Writes whole tiles, from `first_strip` on, as the padded rows of `out`.
template <class Format>
__global__ void unpack(typename Format::View matrix, int first_strip, Rows out) {
  using T = typename Format::Element;
  const int index = static_cast<int>(blockIdx.x) * kUnpackWarps + warp_id();
  const int strip = index / matrix.shape.across();
  if (strip * kTileRows >= out.count) return;
  decode_tile<Format>(matrix, first_strip + strip, index % matrix.shape.across(),
                      [&](int row, int column, const Octet<T>& octet) {
                        *reinterpret_cast<Octet<T>*>(out.row<T>(strip * kTileRows + row) + column) =
                            octet;
                      });
}

/// Block x takes row x of `out`.
template <class Format>
__global__ void gather(typename Format::View matrix, const int32_t* rows, Rows out) {
  using T = typename Format::Element;
  admit_next_kernel();
  wait_for_inputs();
  const int index = static_cast<int>(blockIdx.x);
  const int tile = static_cast<int>(blockIdx.y) * kUnpackWarps + warp_id();
  if (tile >= matrix.shape.across()) return;
  const int wanted = rows[index];
  decode_tile<Format>(matrix, wanted / kTileRows, tile,
                      [&](int row, int column, const Octet<T>& octet) {
                        if (row != wanted % kTileRows) return;
#pragma unroll
                        for (int i = 0; i < 8; ++i) {
                          if (column + i >= out.width) break;
                          if (out.dtype == DType::kF32) {
                            out.row(index)[column + i] = widen(octet[i]);
                          } else {
                            out.row<T>(index)[column + i] = octet[i];
                          }
                        }
                      });
}

}  // namespace tare::cuda
