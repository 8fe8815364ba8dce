// The gated delta rule on a GPU. A block keeps one head's matrix in registers for a whole passage,
// and takes the tokens in chunks through shared memory.
#include "kernels/cuda/groups.cuh"
#include "kernels/cuda/kernels.h"
#include "kernels/delta_call.h"

namespace tare::cuda {
namespace {

constexpr int kChunkTokens = 16;
constexpr int kElementsALane = kMaxDeltaHeadSize / kWarp;
/// So many neighbouring lanes share four columns. Each has four rows of every kDeltaBlock.
constexpr int kSharers = kDeltaBlock / 4;
constexpr int kRowBlocks = kMaxDeltaHeadSize / kDeltaBlock;

struct alignas(16) Quad {
  float at[4];
};

/// A token as the rule takes it, padded with zeros. Its result replaces its value.
struct Prepared {
  Quad parts[DeltaHead::kValue + 1][kMaxDeltaHeadSize / 4];
  float strength;
  float decay;

  __device__ float& element(int part, int i) { return parts[part][i / 4].at[i % 4]; }
};

/// A thread's share of the matrix. In memory, the threads' shares are interleaved by quads.
struct Share {
  Quad rows[4 * kRowBlocks] = {};

  template <class Use>
  __device__ __forceinline__ void with_memory(const DeltaHead& head, int slot, const Use& use) {
    Quad* quads = reinterpret_cast<Quad*>(head.matrix(slot)) + thread_id();
#pragma unroll
    for (int i = 0; i < 4 * kRowBlocks; ++i, quads += block_threads()) {
      if (i / 4 * kDeltaBlock < head.shape.key_size) use(rows[i], *quads);
    }
  }
  __device__ __forceinline__ void load(const DeltaHead& head, int slot) {
    with_memory(head, slot, [](Quad& own, const Quad& stored) { own = stored; });
  }
  __device__ __forceinline__ void save(const DeltaHead& head, int slot) {
    with_memory(head, slot, [](const Quad& own, Quad& stored) { stored = own; });
  }

  /// Calls use(weight, element, column) for each element, with its row's weight in `vector`.
  template <class Use>
  __device__ __forceinline__ void for_each(const Quad* vector, const Use& use) {
#pragma unroll
    for (int block = 0; block < kRowBlocks; ++block) {
      const Quad weights = vector[block * kSharers + thread_id() % kSharers];
#pragma unroll
      for (int i = 0; i < 16; ++i) use(weights.at[i / 4], rows[4 * block + i / 4].at[i % 4], i % 4);
    }
  }

  /// The thread's four columns of vector * matrix.
  __device__ __forceinline__ Quad times(const Quad* vector) {
    Quad sums = {};
    for_each(vector, [&](float weight, float element, int column) {
      sums.at[column] = fmaf(weight, element, sums.at[column]);
    });
#pragma unroll
    for (float& sum : sums.at) sum = reduce_lanes<kSharers>(sum, Sum());
    return sums;
  }

  __device__ __forceinline__ void apply(Prepared& token) {
    Quad& value = token.parts[DeltaHead::kValue][thread_id() / kSharers];
    const float decay = token.decay;
    Quad changes = times(token.parts[DeltaHead::kKey]);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      changes.at[i] = fmaf(-decay, changes.at[i], value.at[i]) * token.strength;
    }
    for_each(token.parts[DeltaHead::kKey], [&](float weight, float& element, int column) {
      element = fmaf(decay, element, weight * changes.at[column]);
    });
    const Quad result = times(token.parts[DeltaHead::kQuery]);
    __syncwarp();
    if (thread_id() % kSharers == 0) value = result;
  }
};

/// A warp convolves one part of a token.
__device__ __forceinline__ void prepare(const DeltaHead& head, int position, int part,
                                        Prepared& token) {
  float sums[kElementsALane] = {};
#pragma unroll 4
  for (int at = head.window_start(position); at <= position; ++at) {
    const float* input = head.input(part, at);
    const float* weights = head.tap(part, position - at);
#pragma unroll
    for (int i = 0; i < kElementsALane; ++i) {
      const int element = i * kWarp + lane_id();
      if (element < head.size(part)) sums[i] = fmaf(input[element], weights[element], sums[i]);
    }
  }
  float squares = 0;
#pragma unroll
  for (float& sum : sums) {
    sum = activate(head.call.activation, sum);
    squares = fmaf(sum, sum, squares);
  }
  float scale = 1;
  if (part != DeltaHead::kValue) {
    scale = head.unit_scale(part, reduce_lanes(squares, Sum()));
  } else if (lane_id() == 0) {
    token.strength = head.strength(position);
    token.decay = head.decay(position);
  }
#pragma unroll
  for (int i = 0; i < kElementsALane; ++i) {
    token.element(part, i * kWarp + lane_id()) = sums[i] * scale;
  }
}

/// A warp normalises and gates one token's result.
__device__ __forceinline__ void finish(const DeltaHead& head, int position, Prepared& token) {
  const int size = head.shape.value_size;
  float squares = 0;
  for (int i = lane_id(); i < size; i += kWarp) {
    const float result = token.element(DeltaHead::kValue, i);
    squares = fmaf(result, result, squares);
  }
  const float scale = inverse_root_mean(reduce_lanes(squares, Sum()), size, head.call.epsilon);
  const int row = head.row(position);
  for (int i = lane_id(); i < size; i += kWarp) {
    const int column = head.index * size + i;
    const float gate = activate(Activation::kSilu, head.call.gates.row(row)[column]);
    store(head.call.out, row, column,
          token.element(DeltaHead::kValue, i) * scale * head.norm_weights()[i] * gate);
  }
}

__global__ void __launch_bounds__(kMaxDeltaHeadSize / 4 * kSharers)
    run_head(const __grid_constant__ DeltaCall call) {
  __shared__ Prepared tokens[kChunkTokens];
  admit_next_kernel();
  wait_for_inputs();
  const DeltaHead head(call, static_cast<int>(blockIdx.y), static_cast<int>(blockIdx.x));
  const Passage& passage = head.passage;
  Share share;
  if (passage.start > 0) share.load(head, passage.source);

  for (int at = passage.start;;) {
    if (at == passage.keep) share.save(head, passage.target);
    if (at == passage.snapshot_at) {
      share.save(head, passage.snapshot);
      head.remember(passage.snapshot, at, at, thread_id(), block_threads());
    }
    __syncthreads();
    if (at == passage.end) break;

    const int count = head.chunk_end(at, kChunkTokens) - at;
    for (int task = warp_id(); task < 3 * count; task += block_warps()) {
      prepare(head, at + task / 3, task % 3, tokens[task / 3]);
    }
    __syncthreads();
    for (int i = 0; i < count; ++i) share.apply(tokens[i]);
    __syncthreads();
    for (int i = warp_id(); i < count; i += block_warps()) {
      if (at + i >= passage.position) finish(head, at + i, tokens[i]);
    }
    at += count;
  }
  head.remember(passage.target, passage.keep, passage.end, thread_id(), block_threads());
}

}  // namespace

void delta(Gpu& gpu, const DeltaCall& call) {
  const int threads = round_up(call.shape.value_size, kDeltaBlock) / 4 * kSharers;
  launch(gpu, run_head, dim3(call.shape.value_heads, call.passage_count), threads, 0, call);
}

}  // namespace tare::cuda
