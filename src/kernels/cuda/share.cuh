// Which weights and which rows a block of the matmul takes.
#pragma once

#include "core/warp.cuh"
#include "formats/tile.h"
#include "kernels/cuda/experts.h"

namespace tare::cuda {

struct Share {
  int strips_before = 0;  ///< Those of the experts before its own.
  int first_strip = 0;    ///< Within its expert.
  int count = 0;          ///< Of rows. A block that has none has nothing to do.
  RowPair first = {};     ///< The others follow it, unless they are listed.
  const RowPair* listed = nullptr;
};

/// A share in shared memory, where it costs the main loop no register.
template <int MostRows>
struct KeptShare {
  RowPair rows[MostRows];  ///< Rows past the last repeat it. Nobody reads their sums.
  int count;
  int first_strip;

  /// The whole block calls it.
  __device__ __forceinline__ void keep(const Share& share) {
    for (int i = thread_id(); i < MostRows; i += block_threads()) {
      const int row = min(i, share.count - 1);
      rows[i] = share.listed != nullptr ? share.listed[row]
                                        : RowPair{share.first.x + row, share.first.out + row};
    }
    if (thread_id() == 0) {
      count = share.count;
      first_strip = share.first_strip;
    }
    __syncthreads();
  }
};

/// The strips of each expert, or of a whole matrix that is not routed.
TARE_HOST_DEVICE int strips_each(TileShape shape, const Routing& routing) {
  return routing.is_set() ? shape.strips() / routing.experts.count : shape.strips();
}

/// Blocks that read the same weights are neighbours, so that all but one find them in the cache. If
/// the call is routed, its inputs must have been waited for.
template <int Strips, int MostRows>
__device__ __forceinline__ Share find_share(TileShape shape, const MatmulCall& call,
                                            const Grouping& grouping) {
  const int block = static_cast<int>(blockIdx.x);
  const Routing& routing = call.routing;
  if (!routing.is_set()) {
    const int shares = ceil_div(call.x.count, MostRows);
    const int first = block % shares * MostRows;
    const int count = min(MostRows, call.x.count - first);
    return {0, block / shares * Strips, count, {first, first}};
  }
  const int strips = strips_each(shape, routing);
  const int blocks_a_share = ceil_div(strips, Strips);
  const int share = block / blocks_a_share;
  if (grouping.shares == nullptr) {
    const int expert = routing.expert_of(0, share);
    return {expert * strips,
            block % blocks_a_share * Strips,
            expert < 0 ? 0 : 1,
            {routing.row_in(call.x, share), share}};
  }
  const ExpertShares own = grouping.shares[share];
  if (own.pairs == 0) return {};
  const int shares = ceil_div(own.pairs, MostRows);
  const int place = block - own.first_share * blocks_a_share;
  const int first = place % shares * MostRows;
  return {own.expert * strips,
          place / shares * Strips,
          min(MostRows, own.pairs - first),
          {},
          grouping.pairs + own.first_pair + first};
}

}  // namespace tare::cuda
