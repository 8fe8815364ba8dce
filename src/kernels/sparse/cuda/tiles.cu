// SpMM over condensed tiles, on tensor cores. A warp takes some tiles of a window, and 64 features.
//
// Lane l gathers eight features, from 8 * (l / 4) on, of the four columns that mma wants of it, and
// feature f of those goes to product f. So x needs no shared memory, and the lane ends with 16
// consecutive features, from 16 * (l % 4) on, of rows l / 4 and l / 4 + 8.
#include <cfloat>

#include "kernels/sparse/cuda/slice.cuh"
#include "kernels/sparse/spmm.h"

namespace tare::cuda {
namespace {

using Eight = Slice<BFloat16>;

constexpr int kWarps = 4;
constexpr int kBand = 64;
constexpr uint32_t kOne = 0x3f80;

/// The bits of the tile's value in that row and column, or zero.
__device__ __forceinline__ uint32_t bits_at(const csr::Tiles& a, const csr::Tile& tile, int row,
                                            int k) {
  const uint32_t mask = tile.masks[row];
  if ((mask >> k & 1) == 0) return 0;
  if (a.values == nullptr) return kOne;
  return a.values[tile.first_value + tile.before[row] + __popc(mask & ((1U << k) - 1))].bits;
}

/// Eight features of one row, from its own entries alone. A tile multiplies its zeros too, and so
/// would spread an infinity or a NaN over its window.
__device__ __forceinline__ void sum_entries(const csr::TiledSpmmCall& call,
                                            const csr::TilePiece& piece, int row, int at,
                                            float (&sums)[8]) {
#pragma unroll
  for (float& sum : sums) sum = 0;
#pragma unroll 1
  for (const csr::Tile* tile = call.a.tiles + piece.begin; tile < call.a.tiles + piece.end;
       ++tile) {
#pragma unroll 1
    for (int k = 0; k < csr::Tile::kSide; ++k) {
      if ((tile->masks[row] >> k & 1) == 0) continue;
      const auto value = bit_cast<float>(bits_at(call.a, *tile, row, k) << 16);
      const Eight x = Eight::load(call.x.row<BFloat16>(tile->columns[k]) + at, call.x.width - at);
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i] = fmaf(value, x[i], sums[i]);
    }
  }
}

__global__ void __launch_bounds__(kWarps* kWarp)
    multiply_tiles(const __grid_constant__ csr::TiledSpmmCall call) {
  admit_next_kernel();
  wait_for_inputs();
  const int index = static_cast<int>(blockIdx.x) * kWarps + warp_id();
  if (index >= call.a.piece_count) return;
  const csr::TilePiece piece = call.a.pieces[index];
  const int upper = lane_id() / 4;
  const int k = lane_id() % 4 * 2;
  const int band = static_cast<int>(blockIdx.y) * kBand;

  float products[8][4] = {};
  for (const csr::Tile* tile = call.a.tiles + piece.begin; tile < call.a.tiles + piece.end;
       ++tile) {
    uint32_t x[4][4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int at = band + 8 * upper;
      const BFloat16* from = call.x.row<BFloat16>(tile->columns[k + i % 2 + i / 2 * 8]) + at;
      const auto words = bit_cast<uint4>(Eight::load(from, call.x.width - at));
      x[i][0] = words.x, x[i][1] = words.y, x[i][2] = words.z, x[i][3] = words.w;
    }
    const auto pair = [&](int row, int first) {
      return bits_at(call.a, *tile, row, first) | bits_at(call.a, *tile, row, first + 1) << 16;
    };
    const uint4 a{pair(upper, k), pair(upper + 8, k), pair(upper, k + 8), pair(upper + 8, k + 8)};
#pragma unroll
    for (int f = 0; f < 8; ++f) {
      const uint32_t halves = f % 2 == 0 ? 0x5410 : 0x7632;
      mma<BFloat16>(
          products[f], a,
          {permute(x[0][f / 2], x[1][f / 2], halves), permute(x[2][f / 2], x[3][f / 2], halves)});
    }
  }

#pragma unroll
  for (int part = 0; part < 4; ++part) {
    const int within = upper + part / 2 * 8;
    const int row = call.a.rows[piece.window * int64_t{csr::Tile::kSide} + within];
    const int at = band + 8 * (k + part % 2);
    const int count = call.x.width - at;
    if (row < 0 || count <= 0) continue;
    float sums[8];
    bool is_finite = true;
#pragma unroll
    for (int f = 0; f < 8; ++f) {
      sums[f] = products[f][part];
      is_finite = is_finite && fabsf(sums[f]) <= FLT_MAX;
    }
    if (!is_finite) sum_entries(call, piece, within, at, sums);
    if (piece.slot < 0) {
      Eight::store(sums, call.out.row<BFloat16>(row) + at, count);
    } else {
      Eight::keep(sums, call.partial.row(piece.slot + within * piece.parts) + at, count);
    }
  }
}

}  // namespace

void tiled_spmm(dev::Cuda& device, const csr::TiledSpmmCall& call) {
  if (call.a.piece_count == 0 || call.x.width == 0) return;
  launch(device.gpu, multiply_tiles,
         dim3(ceil_div(call.a.piece_count, kWarps), ceil_div(call.x.width, kBand)), kWarps * kWarp,
         0, call);
}

}  // namespace tare::cuda
