// A warp as the worker of sparse programs, with its scratch in shared memory.
#include <cmath>

#include "kernels/sparse/cuda/slice.cuh"
#include "kernels/sparse/programs.h"

namespace tare::cuda {
namespace {

constexpr int kMostWarps = 4;

/// Each method ends when all lanes have, and they then see what it wrote.
template <class T>
struct Warp {
  using Value = T;
  using Sum = csr::SumOf<T>;
  static constexpr int kCount = Slice<T>::kCount;

  Sum* scratch;
  int* columns;

  template <class Work>
  __device__ __forceinline__ void each(int count, const Work& work) const {
    for (int i = lane_id(); i < count; i += kWarp) work(i);
    __syncwarp();
  }

  template <class Work>
  __device__ __forceinline__ void each(int outer, int inner, const Work& work) const {
    each(outer * inner, [&](int i) { work(i / inner, i % inner); });
  }

  /// A few lanes take each entry and head.
  __device__ __forceinline__ void dots(const T* own, const Rows& others, const csr::Chunk& chunk,
                                       Sum* into) const {
    const int size = chunk.head_size;
    const int lanes = Slice<T>::lanes_for(size);
    const int lane = lane_id() & (lanes - 1);
    const int count = chunk.entries * chunk.heads;
    for (int first = 0; first < count; first += kWarp / lanes) {
      const int index = first + lane_id() / lanes;
      Sum sum = 0;
      if (index < count) {
        const int head = index % chunk.heads * size;
        const T* row = others.row<T>(chunk.columns[index / chunk.heads]);
        for (int at = lane * kCount; at < size; at += lanes * kCount) {
          const auto a = Slice<T>::load(own + head + at, size - at);
          const auto b = Slice<T>::load(row + head + at, size - at);
#pragma unroll
          for (int i = 0; i < kCount; ++i) sum = fused(a[i], b[i], sum);
        }
      }
      for (int distance = lanes / 2; distance > 0; distance /= 2) {
        sum += __shfl_xor_sync(kAllLanes, sum, distance);
      }
      if (index < count && lane == 0) into[index] = sum;
    }
    __syncwarp();
  }

  /// A lane takes a slice of a head through all the entries.
  __device__ __forceinline__ void add_weighted(const Sum* weights, const Rows& others,
                                               const csr::Chunk& chunk, Sum* sums) const {
    each(chunk.heads, ceil_div(chunk.head_size, kCount), [&](int head, int slice) {
      const int at = head * chunk.head_size + slice * kCount;
      const int count = chunk.head_size - slice * kCount;
      Sum held[kCount] = {};
#pragma unroll 4
      for (int entry = 0; entry < chunk.entries; ++entry) {
        const auto row = Slice<T>::load(others.row<T>(chunk.columns[entry]) + at, count);
        const Sum weight = weights[entry * chunk.heads + head];
#pragma unroll
        for (int i = 0; i < kCount; ++i) held[i] = fused(weight, row[i], held[i]);
      }
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (i < count) sums[at + i] += held[i];
      }
    });
  }

  __device__ __forceinline__ void exponentiate(Sum* values, int count) const {
    each(count, [=](int i) {
      if constexpr (std::is_same_v<Sum, double>) {
        values[i] = exp(values[i]);
      } else {
        values[i] = expf(values[i]);
      }
    });
  }

  /// Other warps hide the wait.
  __device__ __forceinline__ void prefetch(const csr::Pattern& /*a*/, int /*begin*/,
                                           int /*entries*/, const Rows& /*others*/,
                                           int /*width*/) const {}
};

template <class T, class Code>
__global__ void __launch_bounds__(kMostWarps* kWarp)
    take_items(const __grid_constant__ Code program, int count, int warp_bytes) {
  admit_next_kernel();
  wait_for_inputs();
  const int64_t index = int64_t{blockIdx.x} * block_warps() + warp_id();
  if (index >= count) return;
  int* columns = reinterpret_cast<int*>(dynamic_shared() + warp_id() * warp_bytes);
  Warp<T> warp{reinterpret_cast<csr::SumOf<T>*>(columns + csr::kChunk), columns};
  if constexpr (csr::kTakesPieces<Code>) {
    program(warp, csr::Piece(program.a.pieces[index]));
  } else {
    program(warp, csr::CutRow(program.a.cut_rows[index]));
  }
}

template <class T, class Code>
void launch_program(Gpu& gpu, const Code& program) {
  const int count = csr::kTakesPieces<Code> ? program.a.piece_count : program.a.cut_row_count;
  if (count == 0) return;
  const int warp_bytes =
      round_up(csr::kChunk * sizeof(int) + program.scratch() * sizeof(csr::SumOf<T>), 16);
  const int warps = std::clamp(gpu.shared_bytes / warp_bytes, 1, kMostWarps);
  launch(gpu, take_items<T, Code>, dim3(ceil_div(count, warps)), warps * kWarp, warps * warp_bytes,
         program, count, warp_bytes);
}

}  // namespace

void run_sparse_program(dev::Cuda& device, const csr::ProgramCall& call) {
  csr::with_feature_type(call.dtype, [&]<class T>(T) {
    std::visit([&](const auto& program) { launch_program<T>(device.gpu, program); }, call.program);
  });
}

}  // namespace tare::cuda
