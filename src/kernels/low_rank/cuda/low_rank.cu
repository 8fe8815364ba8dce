// Low-rank updates on a GPU: a launch for each factor. Block x takes one row.
#include "device/warp.cuh"
#include "kernels/low_rank/low_rank.h"
#include "kernels/rows/cuda/element.cuh"

namespace tare::cuda {
namespace {

constexpr int kDownThreads = 128;
constexpr int kUpThreads = 256;

/// Block y takes one column of `inner`.
__global__ void multiply_down(LowRankCall call) {
  __shared__ float parts[kDownThreads / kWarp];
  admit_next_kernel();
  wait_for_inputs();
  const int row = static_cast<int>(blockIdx.x);
  for (const PackedUpdate& update : call.updates_of(row)) {
    const int k = static_cast<int>(blockIdx.y) - update.inner;
    if (k < 0 || k >= update.rank) continue;
    float sum = 0;
#pragma unroll 8
    for (int column = thread_id(); column < call.x.width; column += kDownThreads) {
      sum = fmaf(load_as(update.dtype, update.down, update.down_index(k, column)),
                 load_as(call.x.dtype, call.x.data, row * call.x.stride + column), sum);
    }
    sum = reduce_lanes(sum, Sum());
    if (lane_id() == 0) parts[warp_id()] = sum;
    __syncthreads();
    if (thread_id() > 0) return;
    for (int part = 1; part < kDownThreads / kWarp; ++part) sum += parts[part];
    call.inner.row(row)[blockIdx.y] = sum * update.scale;
    return;
  }
}

/// A thread takes one column of `out`.
__global__ void multiply_up(LowRankCall call) {
  admit_next_kernel();
  wait_for_inputs();
  const int row = static_cast<int>(blockIdx.x);
  const int column = static_cast<int>(blockIdx.y) * kUpThreads + thread_id();
  if (column >= call.out.width) return;
  float sum = 0;
  for (const PackedUpdate& update : call.updates_of(row)) {
    const int offset = column - update.first;
    if (offset < 0 || offset % update.step != 0 || offset / update.step >= update.rows) continue;
#pragma unroll 4
    for (int k = 0; k < update.rank; ++k) {
      sum = fmaf(load_as(update.dtype, update.up, update.up_index(offset / update.step, k)),
                 call.inner.row(row)[update.inner + k], sum);
    }
  }
  call.out.row(row)[column] = sum;
}

}  // namespace

void low_rank(dev::Cuda& device, const LowRankCall& call) {
  launch(device.gpu, multiply_down, dim3(call.x.count, call.inner.width), kDownThreads, 0, call);
  launch(device.gpu, multiply_up, dim3(call.x.count, ceil_div(call.out.width, kUpThreads)),
         kUpThreads, 0, call);
}

}  // namespace tare::cuda
