// A warp takes a tile, and each lane a source. Lanes read the same arcs and neighbouring distances,
// and need nothing of each other.
#include <cmath>

#include "device/warp.cuh"
#include "kernels/paths/sweep.h"

namespace tare::cuda {
namespace {

static_assert(paths::kSources == kWarp);

template <class T>
struct PathLane {
  T* distances;
  int source;
  int vertices;

  [[nodiscard]] __device__ __forceinline__ T& of(int v) const {
    return distances[int64_t{v} * kWarp];
  }

  __device__ __forceinline__ void begin() const {
    for (int v = 0; v < vertices; ++v) of(v) = v == source ? 0 : INFINITY;
  }

  __device__ __forceinline__ void push(int v, const paths::Arcs& arcs) const {
    const T own = of(v);
    if (own == INFINITY) return;
    for (int arc = arcs.starts[v]; arc < arcs.starts[v + 1]; ++arc) {
      const T through = own + static_cast<const T*>(arcs.weights)[arc];
      if (T& to = of(arcs.ends[arc]); through < to) to = through;
    }
  }

  __device__ __forceinline__ bool pull(
      int v, const paths::Arcs& arcs) const {  // NOLINT(modernize-use-nodiscard)
    const T before = of(v);
    T least = before;
#pragma unroll 8
    for (int arc = arcs.starts[v]; arc < arcs.starts[v + 1]; ++arc) {
      const T through = of(arcs.ends[arc]) + static_cast<const T*>(arcs.weights)[arc];
      least = through < least ? through : least;
    }
    of(v) = least;
    return least < before;
  }
};

template <class T>
__global__ void __launch_bounds__(kWarp)
    sweep_tiles(const __grid_constant__ paths::SweepCall call) {
  admit_next_kernel();
  wait_for_inputs();
  const int64_t first = int64_t{blockIdx.x} * kWarp;
  PathLane<T> lane{static_cast<T*>(call.tiles) + first * call.vertices + lane_id(),
                   call.sources[first + lane_id()], call.vertices};
  const int sweeps = reduce_lanes(paths::sweep(lane, call), Max());
  if (first + lane_id() == 0 && call.sweeps != nullptr) *call.sweeps = sweeps;
}

}  // namespace

void sweep_paths(dev::Cuda& device, const paths::SweepCall& call) {
  launch(device.gpu, call.dtype == DType::kF64 ? sweep_tiles<double> : sweep_tiles<float>,
         dim3(call.tile_count), kWarp, 0, call);
}

}  // namespace tare::cuda
