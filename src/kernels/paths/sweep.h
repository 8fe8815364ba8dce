// Shortest paths from a tile of sources at once, as min-plus products. A tile is the distances
// [vertices, kSources], so an arc is relaxed for all of its sources with one addition of vectors.
#pragma once

#include "device/kernel.h"
#include "kernels/sparse/worker.h"

namespace tare::paths {

constexpr int kSources = 32;

/// Each vertex's arcs: their other ends, and their weights, none of which is negative.
struct Arcs {
  const int32_t* starts = nullptr;
  const int32_t* ends = nullptr;
  const void* weights = nullptr;
};

struct SweepCall {
  int vertices = 0;
  DType dtype = DType::kF64;  ///< Of weights and distances, or F32.
  Arcs incoming;
  /// After an elimination, these lead to later vertices, and `incoming` come from later ones. Some
  /// shortest path then climbs and descends only once. Without these, `incoming` are the graph's.
  Arcs climbing;
  int most_sweeps = 0;  ///< Of the graph's own arcs.
  int tile_count = 0;
  const int32_t* sources = nullptr;  ///< [tiles, kSources]
  void* tiles = nullptr;
  /// If not null, this gets the sweeps that changed a distance of the first source's tile.
  int* sweeps = nullptr;
};

/// `tile` has the distances from one source or from several, and these methods:
///
///   begin()        Makes them all infinite, but the sources' own.
///   push(v, arcs)  Relaxes arcs that leave v, unless it has not been reached.
///   pull(v, arcs)  Relaxes arcs that come to v, and says whether that changed anything.
///
/// Returns the sweeps that changed a distance.
template <class Tile>
TARE_WORKER int sweep(Tile& tile, const SweepCall& call) {
  const int last = call.vertices - 1;
  tile.begin();
  if (call.climbing.starts != nullptr) {
    for (int v = 0; v <= last; ++v) tile.push(v, call.climbing);
    for (int v = last; v >= 0; --v) tile.pull(v, call.incoming);
    return 1;
  }
  for (int done = 0; done < call.most_sweeps; ++done) {
    bool has_changed = false;
    for (int i = 0; i <= last; ++i)
      has_changed |= tile.pull(done % 2 == 0 ? i : last - i, call.incoming);
    if (!has_changed) return done;
  }
  return call.most_sweeps;
}

}  // namespace tare::paths

namespace tare {

TARE_KERNEL(void, sweep_paths, const paths::SweepCall& call);

}  // namespace tare
