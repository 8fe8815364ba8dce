// The GPU's kernels that work on each row alone.
#include "kernels/rows/cuda/norm_rope.cuh"
#include "kernels/rows/rows.h"

namespace tare::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void combine_elements(ElementwiseCall call) {
  admit_next_kernel();
  wait_for_inputs();
  const int row = static_cast<int>(blockIdx.x);
  const float* a = call.a.row(call.picked_rows != nullptr ? call.picked_rows[row] : row);
  const int step = static_cast<int>(gridDim.y) * kThreads;
  for (int i = static_cast<int>(blockIdx.y) * kThreads + thread_id(); i < call.out.width;
       i += step) {
    float value = activate(call.activation, a[call.a.width == 1 ? 0 : i] * call.scale);
    if (call.combine == ElementwiseCall::Combine::kAdd) value += call.b.row(row)[i];
    if (call.combine == ElementwiseCall::Combine::kMultiply) value *= call.b.row(row)[i];
    if (value < call.lowest) value = call.lowest;
    if (value > call.highest) value = call.highest;
    store(call.out, row, i, value);
  }
}

__global__ void gate_pairs(ClampedGateCall call) {
  admit_next_kernel();
  wait_for_inputs();
  const int row = static_cast<int>(blockIdx.x);
  const int column = static_cast<int>(blockIdx.y) * kThreads + thread_id();
  if (column >= call.out.width) return;
  const auto capped = [&](float x) { return x > call.limit ? call.limit : x; };
  const float gate = capped(call.x.row(row)[2 * column]);
  const float value = -capped(-capped(call.x.row(row)[2 * column + 1]));
  store(call.out, row, column,
        gate * activate(Activation::kSigmoid, call.sharpness * gate) * (value + 1));
}

/// A block takes one head.
__global__ void copy_heads(JoinHeadsCall call) {
  admit_next_kernel();
  wait_for_inputs();
  const int number = static_cast<int>(blockIdx.x);
  const JoinHeadsCall::Head a = call.head_in(call.a, number);
  const JoinHeadsCall::Head b = call.head_in(call.b, number);
  const JoinHeadsCall::Head out = call.head_in(call.out, number);
  for (int i = thread_id(); i < out.size; i += block_threads()) {
    const float value = i < a.size            ? call.a.row(a.row)[a.first + i]
                        : i < a.size + b.size ? call.b.row(b.row)[b.first + i - a.size]
                                              : 0;
    store(call.out, out.row, out.first + i, value);
  }
}

/// A block is one warp, and takes one row.
__global__ void reduce_rows(ReduceCall call) {
  admit_next_kernel();
  wait_for_inputs();
  const int row = static_cast<int>(blockIdx.x);
  float so_far = call.identity();
  for (int i = lane_id(); i < call.x.width; i += kWarp) so_far = call(so_far, call.x.row(row)[i]);
  so_far = reduce_lanes(so_far, call);
  if (lane_id() == 0) *call.out.row(row) = so_far;
}

/// So it is here.
__global__ void centre_and_normalise(LayerNormCall call) {
  admit_next_kernel();
  wait_for_inputs();
  const int row = static_cast<int>(blockIdx.x);
  const int size = call.x.width;
  const float* x = call.x.row(row);
  float sum = 0;
#pragma unroll 8
  for (int i = lane_id(); i < size; i += kWarp) sum += x[i];
  const float mean = reduce_lanes(sum, Sum()) / static_cast<float>(size);
  float squares = 0;
#pragma unroll 8
  for (int i = lane_id(); i < size; i += kWarp) squares = fmaf(x[i] - mean, x[i] - mean, squares);
  const float factor = inverse_root_mean(reduce_lanes(squares, Sum()), size, call.epsilon);
#pragma unroll 4
  for (int i = lane_id(); i < size; i += kWarp) {
    store(call.out, row, i, (x[i] - mean) * factor * call.weights[i] + call.weights[size + i]);
  }
}

/// Block x takes a text, and each thread one column.
__global__ void pool_rows(PoolCall call) {
  admit_next_kernel();
  wait_for_inputs();
  const int column = static_cast<int>(blockIdx.y) * kThreads + thread_id();
  if (column >= call.out.width) return;
  const TextRows text = call.texts[blockIdx.x];
  const bool is_max = call.mode == Pooling::kMax;
  const ReduceCall larger{.reduction = Reduction::kMax};
  float so_far = is_max ? larger.identity() : 0;
#pragma unroll 8
  for (int row = call.begin(text); row < call.end(text); ++row) {
    const float next = call.x.row(text.first + row)[column];
    so_far = is_max ? larger(next, so_far) : fmaf(next, call.weight(text, row), so_far);
  }
  call.out.row(static_cast<int>(blockIdx.x))[column] = so_far;
}

__global__ void write_rope_table(RopeTableCall call) {
  admit_next_kernel();
  wait_for_inputs();
  for (int i = thread_id(); i < call.out.width / 2; i += block_threads()) {
    write_rope_entry(call, static_cast<int>(blockIdx.x), i);
  }
}

/// A block normalises one group that is a whole row, or larger than a head.
__global__ void normalise_group(NormRopeCall call) {
  admit_next_kernel();
  prefetch_weights(call.norm_weights, call.group_size);
  wait_for_inputs();
  normalise_by_block(call, static_cast<int>(blockIdx.x),
                     static_cast<int>(blockIdx.y) * call.group_size);
}

constexpr int kHeadWarps = 4;

/// A warp takes one head of call z.
__global__ void process_heads(const __grid_constant__ NormRopeCalls all) {
  admit_next_kernel();
  const NormRopeCall& call = all.calls[blockIdx.z];
  const int size = call.group_size;
  const int row = static_cast<int>(blockIdx.x);
  const int head = static_cast<int>(blockIdx.y) * kHeadWarps + warp_id();
  if (head * size >= call.x.width) return;
  const float* x = call.x.row(row) + head * size;
  const float* weights = call.norm_weights;
  const HeadWriter writer(call, row);
  if (weights != nullptr) prefetch_weights(weights, size);
  wait_for_inputs();

  float factor = 1;
  if (weights != nullptr) {
    float squares = 0;
#pragma unroll 4
    for (int i = lane_id(); i < size; i += kWarp) squares = fmaf(x[i], x[i], squares);
    factor = inverse_root_mean(reduce_lanes(squares, Sum()), size, call.epsilon);
  }
  const auto element = [&](int i) {
    return weights != nullptr ? x[i] * factor * weights[i] : x[i];
  };
  const int half = call.rope_table.width / 2;
#pragma unroll 2
  for (int i = lane_id(); i < half; i += kWarp) {
    float a = element(i);
    float b = element(half + i);
    rotate_pair(a, b, call.rope_table.row(row)[i], call.rope_table.row(row)[half + i]);
    writer.write(head, i, a);
    writer.write(head, half + i, b);
  }
#pragma unroll 2
  for (int i = 2 * half + lane_id(); i < size; i += kWarp) {
    writer.write(head, i, with_residual(call, row, head * size + i, element(i)));
  }
  if (call.target == NormRopeCall::Target::kRows) return;
  for (int i = size + lane_id(); i < padded_head_size(call.cache); i += kWarp) {
    writer.write(head, i, 0);
  }
}

}  // namespace

void elementwise(dev::Cuda& device, const ElementwiseCall& call) {
  const dim3 blocks(call.out.count, std::min(ceil_div(call.out.width, kThreads), 64));
  launch(device.gpu, combine_elements, blocks, kThreads, 0, call);
}

void clamped_gate(dev::Cuda& device, const ClampedGateCall& call) {
  launch(device.gpu, gate_pairs, dim3(call.out.count, ceil_div(call.out.width, kThreads)), kThreads,
         0, call);
}

void join_heads(dev::Cuda& device, const JoinHeadsCall& call) {
  launch(device.gpu, copy_heads, call.tokens * call.heads, 4 * kWarp, 0, call);
}

void reduce(dev::Cuda& device, const ReduceCall& call) {
  launch(device.gpu, reduce_rows, call.x.count, kWarp, 0, call);
}

void layer_norm(dev::Cuda& device, const LayerNormCall& call) {
  launch(device.gpu, centre_and_normalise, call.x.count, kWarp, 0, call);
}

void pool(dev::Cuda& device, const PoolCall& call) {
  launch(device.gpu, pool_rows, dim3(call.out.count, ceil_div(call.out.width, kThreads)), kThreads,
         0, call);
}

void rope_table(dev::Cuda& device, const RopeTableCall& call) {
  launch(device.gpu, write_rope_table, call.out.count, 2 * kWarp, 0, call);
}

void norm_rope(dev::Cuda& device, std::span<const NormRopeCall> calls) {
  NormRopeCalls small;
  int most_heads = 0;
  for (const NormRopeCall& call : calls) {
    const int per_row = call.x.width / call.group_size;
    if (call.group_size > kMaxHeadSize || (per_row == 1 && is_plain_norm(call))) {
      launch(device.gpu, normalise_group, dim3(call.x.count, per_row), kNormWarps * kWarp, 0, call);
    } else {
      small.calls[small.count++] = call;
      most_heads = std::max(most_heads, per_row);
    }
  }
  if (small.count == 0) return;
  launch(device.gpu, process_heads,
         dim3(calls[0].x.count, ceil_div(most_heads, kHeadWarps), small.count), kHeadWarps * kWarp,
         0, small);
}

}  // namespace tare::cuda
