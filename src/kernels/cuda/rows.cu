// The GPU's kernels that work on each row alone.
#include "kernels/cuda/cache.cuh"
#include "kernels/cuda/element.cuh"
#include "kernels/cuda/kernels.h"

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
    float value = activate(call.activation, a[i] * call.scale);
    if (call.combine == ElementwiseCall::Combine::kAdd) value += call.b.row(row)[i];
    if (call.combine == ElementwiseCall::Combine::kMultiply) value *= call.b.row(row)[i];
    store(call.out, row, i, value);
  }
}

__global__ void write_rotations(RotationsCall call) {
  admit_next_kernel();
  wait_for_inputs();
  for (int i = thread_id(); i < call.out.width / 2; i += block_threads()) {
    write_rotation(call, static_cast<int>(blockIdx.x), i);
  }
}

__device__ __forceinline__ float inverse_root_mean(float squares, const GroupsCall& call) {
  return 1 / sqrtf(squares / static_cast<float>(call.group_size) + call.epsilon);
}

/// A block normalises one group that is larger than a head. This kernel is all latency, so each
/// thread holds its first elements in registers, and has their weights before they arrive.
__global__ void normalise_group(GroupsCall call) {
  constexpr int kHeld = 16;
  admit_next_kernel();
  const int size = call.group_size;
  const int row = static_cast<int>(blockIdx.x);
  const int first = static_cast<int>(blockIdx.y) * size;
  const float* x = call.x.row(row) + first;
  const auto hold = [&](float(&held)[kHeld], const float* from) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      held[i] = i * kThreads + thread_id() < size ? from[i * kThreads + thread_id()] : 0;
    }
  };
  float weights[kHeld];
  float values[kHeld];
  hold(weights, call.norm_weights);
  wait_for_inputs();
  hold(values, x);

  float squares = 0;
#pragma unroll
  for (const float value : values) squares = fmaf(value, value, squares);
  const int rest = kHeld * kThreads + thread_id();
#pragma unroll 8
  for (int i = rest; i < size; i += kThreads) squares = fmaf(x[i], x[i], squares);
  const float scale = inverse_root_mean(reduce_block(squares, Sum()), call);
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const int column = i * kThreads + thread_id();
    if (column < size) store(call.out, row, first + column, values[i] * scale * weights[i]);
  }
  for (int i = rest; i < size; i += kThreads) {
    store(call.out, row, first + i, x[i] * scale * call.norm_weights[i]);
  }
}

struct HeadCalls {
  GroupsCall calls[kMaxGroupsCalls];
};

constexpr int kHeadWarps = 4;
constexpr int kPairsALane = kMaxHeadSize / 2 / kWarp;

/// A warp takes one head of call z. Each lane has the elements i and i + half for a few i.
__global__ void process_heads(const __grid_constant__ HeadCalls all) {
  admit_next_kernel();
  const GroupsCall& call = all.calls[blockIdx.z];
  const int size = call.group_size;
  const int half = ceil_div(size, 2);
  const int row = static_cast<int>(blockIdx.x);
  const int head = static_cast<int>(blockIdx.y) * kHeadWarps + warp_id();
  if (head * size >= call.x.width) return;
  const auto for_each_element = [&](const auto& use) {
#pragma unroll
    for (int i = 0; i < 2 * kPairsALane; ++i) {
      const int pair = i / 2 * kWarp + lane_id();
      if (pair < half && pair + i % 2 * half < size) use(i, pair + i % 2 * half);
    }
  };

  // The step's description and the weights come from no kernel.
  const bool cached = call.target != GroupsCall::Target::kRows;
  const Place place = cached ? call.places[row] : Place{};
  const int page = cached ? place.pages[place.position / kPageTokens] : 0;
  float weights[2 * kPairsALane] = {};
  if (call.norm_weights != nullptr) {
    for_each_element([&](int i, int element) { weights[i] = call.norm_weights[element]; });
  }
  wait_for_inputs();

  float values[2 * kPairsALane] = {};
  float turns[2 * kPairsALane] = {};
  for_each_element([&](int i, int element) {
    values[i] = call.x.row(row)[head * size + element];
    if (call.rotations.data != nullptr) turns[i] = call.rotations.row(row)[element];
  });
  if (call.norm_weights != nullptr) {
    float squares = 0;
#pragma unroll
    for (const float value : values) squares = fmaf(value, value, squares);
    const float scale = inverse_root_mean(reduce_lanes(squares, Sum()), call);
    for_each_element([&](int i, int) { values[i] = values[i] * scale * weights[i]; });
  }
  if (call.rotations.data != nullptr) {
#pragma unroll
    for (int i = 0; i < 2 * kPairsALane; i += 2) {
      const float a = values[i];
      const float b = values[i + 1];
      values[i] = fmaf(-b, turns[i + 1], a * turns[i]);
      values[i + 1] = fmaf(a, turns[i + 1], b * turns[i]);
    }
  }

  if (!cached) {
    for_each_element(
        [&](int i, int element) { store(call.out, row, head * size + element, values[i]); });
    return;
  }
  const auto cache = [&](int element, float value) {
    const int token = place.position % kPageTokens;
    store_as(call.cache.dtype, head_in_page(call.cache, page, head),
             call.target == GroupsCall::Target::kKeys ? key_index(token, element)
                                                      : value_index(token, element),
             value);
  };
  for_each_element([&](int i, int element) { cache(element, values[i]); });
  for (int i = size + lane_id(); i < padded_head_size(call.cache); i += kWarp) cache(i, 0);
}

__global__ void read_zeros(uint4* memory, int64_t count) {
  wait_for_inputs();
  uint32_t seen = 0;
#pragma unroll 8
  for (int64_t i = int64_t{blockIdx.x} * kThreads + thread_id(); i < count;
       i += int64_t{gridDim.x} * kThreads) {
    const uint4 words = load_once(memory + i);
    seen |= words.x | words.y | words.z | words.w;
  }
  if (seen != 0) memory->x = seen;
}

}  // namespace

void elementwise(Gpu& gpu, const ElementwiseCall& call) {
  const dim3 blocks(call.out.count, std::min(ceil_div(call.out.width, kThreads), 64));
  launch(gpu, combine_elements, blocks, kThreads, 0, call);
}

void rotations(Gpu& gpu, const RotationsCall& call) {
  launch(gpu, write_rotations, call.out.count, 2 * kWarp, 0, call);
}

void groups(Gpu& gpu, std::span<const GroupsCall> calls) {
  HeadCalls small;
  int count = 0;
  int most_heads = 0;
  for (const GroupsCall& call : calls) {
    const int per_row = call.x.width / call.group_size;
    if (call.group_size > kMaxHeadSize) {
      launch(gpu, normalise_group, dim3(call.x.count, per_row), kThreads, 0, call);
    } else {
      small.calls[count++] = call;
      most_heads = std::max(most_heads, per_row);
    }
  }
  if (count == 0) return;
  launch(gpu, process_heads, dim3(calls[0].x.count, ceil_div(most_heads, kHeadWarps), count),
         kHeadWarps * kWarp, 0, small);
}

void read_through(Gpu& gpu, const Buffer& memory) {
  launch(gpu, read_zeros, 8 * gpu.multiprocessors, kThreads, 0, memory.as<uint4>(),
         memory.bytes() / int64_t{sizeof(uint4)});
}

}  // namespace tare::cuda
