// What the CUDA decoders of all formats share. A lane has an upper and a lower octet of each chunk.
//
// A format supplies a `View` for kernels, and a `Reader(view, strip, first tile, shared memory)`:
//   fetch()               starts the loads of the next tile, and returns them
//   decode(loaded, use)   calls use(chunk, upper, lower) for chunks 0 to 3
//   prefetch(tiles)       asks the second-level cache for so many of the tiles that come next
//   kSharedBytes          the shared memory that it needs, for its warp alone
#pragma once

#include "core/warp.cuh"
#include "formats/tile.h"

namespace tare {

/// Where in its tile this lane's upper octet of a chunk begins. The lower one is 8 rows down.
__device__ __forceinline__ int row_in_tile(int chunk) { return chunk / 2 * 16 + lane_id() / 4; }
__device__ __forceinline__ int column_in_tile(int chunk) {
  return chunk % 2 * 32 + lane_id() % 4 * 8;
}

}  // namespace tare
