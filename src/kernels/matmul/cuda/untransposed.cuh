// The GPU's product of a few rows of x and a BF16 matrix as it stands, where a matmul takes its
// transpose. Tensor cores sum along a fragment, so each tile turns round in shared memory.
#pragma once

#include "kernels/matmul/cuda/unpack.cuh"
#include "layouts/lossless/cuda.cuh"

namespace tare::cuda {

/// The formats of another framework's weights.
template <class Format>
constexpr bool kKeepsBf16 =
    std::is_same_v<Format, LosslessTiles<3>> || std::is_same_v<Format, LosslessTiles<4>> ||
    std::is_same_v<Format, DenseTiles<BFloat16>>;

constexpr int kUntransposedWarps = 8;
constexpr int kUntransposedRows = 16;

/// A warp's shared memory: a tile that has been turned round, and in the end the warp's sums.
union alignas(16) TurnedTile {
  BFloat16 columns[kTileColumns][kTileRows + 8];  ///< By slot. The padding spreads the banks.
  float sums[kUntransposedRows][kTileColumns];

  /// Lanes that write together have neighbouring slots.
  __device__ static int slot_of(int column) {
    return column / 32 * 32 + column % 8 * 4 + column % 32 / 8;
  }
};

template <class Format>
constexpr int kUntransposedSharedBytes = kUntransposedWarps*(Format::Reader::kSharedBytes +
                                                             sizeof(TurnedTile));

/// Block (x, y) takes column x of the tiles, for kUntransposedRows rows. Its warps take the strips
/// in turn, and their sums are added in order.
template <class Format>
__global__ void __launch_bounds__(kUntransposedWarps* kWarp, 1)
    multiply_untransposed(const __grid_constant__ typename Format::View matrix, Rows x, Rows out) {
  using Elements = Fragment<BFloat16>;
  constexpr int kBatches = kUntransposedRows / 8;
  auto* all = reinterpret_cast<TurnedTile*>(dynamic_shared() +
                                            kUntransposedWarps * Format::Reader::kSharedBytes);
  TurnedTile& own = all[warp_id()];
  const int tile = static_cast<int>(blockIdx.x);
  const int top = static_cast<int>(blockIdx.y) * kUntransposedRows;

  float sums[kTileColumns / 16][kBatches][4] = {};
  for (int strip = warp_id(); strip < matrix.shape.strips(); strip += kUntransposedWarps) {
    if (strip + kUntransposedWarps < matrix.shape.strips()) {
      matrix.prefetch(strip + kUntransposedWarps, {tile, tile + 1});
    }
    decode_tile<Format>(matrix, strip, tile, [&](int row, int column, const Elements& fragment) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        own.columns[TurnedTile::slot_of(column % kTileColumns + i)][row] = fragment[i];
      }
    });
    __syncwarp();
#pragma unroll
    for (int batch = 0; batch < kBatches; ++batch) {
      const BFloat16* row = x.row<BFloat16>(min(top + 8 * batch + lane_id() / 4, x.count - 1));
      const Elements operand = Elements::of([&](int i) {
        const int at = strip * kTileRows + lane_id() % 4 * 8 + i;
        return at < x.width ? row[at] : BFloat16{};
      });
      const auto columns = [&](int first) {
        return load_fragment(&own.columns[first + lane_id() / 4][lane_id() % 4 * 8]);
      };
#pragma unroll
      for (int i = 0; i < kTileColumns / 16; ++i) {
        multiply_add(sums[i][batch], columns(16 * i), columns(16 * i + 8), operand);
      }
    }
    __syncwarp();
  }

#pragma unroll
  for (int i = 0; i < kTileColumns / 16 * kBatches * 4; ++i) {
    const int part = i / 4 / kBatches;
    const int batch = i / 4 % kBatches;
    own.sums[8 * batch + lane_id() % 4 * 2 + i % 2][16 * part + i % 4 / 2 * 8 + lane_id() / 4] =
        sums[part][batch][i % 4];
  }
  __syncthreads();
  wait_for_inputs();  // For the warps that had no strip.
  for (int i = thread_id(); i < kUntransposedRows * kTileColumns; i += block_threads()) {
    const int row = i / kTileColumns;
    const int column = tile * kTileColumns + i % kTileColumns;
    if (top + row >= out.count || column >= out.width) continue;
    float sum = 0;
    for (int warp = 0; warp < kUntransposedWarps; ++warp) {
      sum += all[warp].sums[row][TurnedTile::slot_of(i % kTileColumns)];
    }
    out.row<BFloat16>(top + row)[column] = narrow<BFloat16>(sum);
  }
}

}  // namespace tare::cuda
