// Attention on a GPU. A prompt has queries enough to fill the device. A single token does not, so
// its pages are dealt out among warps and blocks, by position alone, and their states are merged.
#include "kernels/cuda/element.cuh"
#include "kernels/cuda/kernels.h"
#include "kernels/cuda/softmax.cuh"

namespace tare::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kSplits = 16;       // The most blocks that share one token's pages.
constexpr int kBlockQueries = 8;  // The most heads of one token in a block.
constexpr int kLaunchTokens = 64;

__device__ __forceinline__ int group_of(const AttentionCall& call) {
  return call.queries.width / call.keys.head_size / call.keys.heads;
}

/// Page `index` of the token in `row`, in whichever pool that token reads it from.
template <bool Coded>
__device__ __forceinline__ int page_of(const AttentionCall& call, int row, Place place, int index) {
  const bool is_coded = Coded && call.coded.is_read(place.position, index);
  return (is_coded ? call.coded.places[row].pages : place.pages)[index];
}

/// A warp takes slice z of one head of one run. Neighbours share a KV head, and so the first-level
/// cache.
template <class T, int HeadSize, bool Coded>
__global__ void __launch_bounds__(kWarps* kWarp) attend_runs(AttentionCall call) {
  wait_for_inputs();
  const int group = group_of(call);
  const int task = static_cast<int>(blockIdx.y) * kWarps + warp_id();
  if (task >= call.run_count * group) return;
  const Run run = call.runs[call.run_count - 1 - task / group];  // The longest go first.
  const int kv_head = static_cast<int>(blockIdx.x);
  const int head = kv_head * group + task % group;
  const Place place = call.places[run.first];

  constexpr int kSlice = kSliceSize<HeadSize>;
  WarpAttention<T, HeadSize, 2, Coded> attention{
      kSlice < HeadSize ? static_cast<int>(blockIdx.z) * kSlice : 0};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int token = half * 8 + lane_id() / 4;
    if (token < run.count)
      attention.set_query(half, call, run.first + token, head, place.position + token);
  }
  const int written = place.position + run.count;
  for (int index = first_visible(place.position, call.window) / kPageTokens;
       index * kPageTokens < written; ++index) {
    attention.add_page(call, page_of<Coded>(call, run.first, place, index), kv_head, index,
                       written);
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int token = half * 8 + lane_id() / 4;
    const float scale = 1 / reduce_lanes<4>(attention.mass[half], Sum());
    attention.for_each_sum(half, [&](int at, float sum) {
      const int element = attention.first_value + at;
      if (token >= run.count || element >= call.keys.head_size) return;
      store(call.out, run.first + token, head * call.keys.head_size + element, sum * scale);
    });
  }
}

/// One query's softmax over some of its pages.
template <int HeadSize>
struct State {
  float sums[HeadSize];
  float peak;
  float mass;
};

struct Merged {
  float sum = 0;
  float peak = kNoPeak;
  float mass = 0;
};

/// Merges one element of `count` states, at most Most, in order. All the loads start at once.
template <int Most, int HeadSize>
__device__ __forceinline__ Merged merge(const volatile State<HeadSize>* states, int count,
                                        int element) {
  Merged parts[Most];
  Merged all;
#pragma unroll
  for (int i = 0; i < Most; ++i) {
    if (i < count) parts[i] = {states[i].sums[element], states[i].peak, states[i].mass};
  }
#pragma unroll
  for (const Merged& part : parts) all.peak = fmaxf(all.peak, part.peak);
#pragma unroll
  for (const Merged& part : parts) {
    const float take = exp2f(part.peak - all.peak);
    all.sum = fmaf(part.sum, take, all.sum);
    all.mass = fmaf(part.mass, take, all.mass);
  }
  return all;
}

/// Whether this block is the last of `blocks` to get here. It then sees what the others wrote.
__device__ __forceinline__ bool arrives_last(uint32_t* counter, int blocks) {
  __shared__ bool last;
  __threadfence();
  __syncthreads();
  if (thread_id() == 0) {
    last = atomicInc(counter, blocks - 1) == static_cast<uint32_t>(blocks - 1);
    __threadfence();
  }
  __syncthreads();
  return last;
}

/// Block (x, y, z) takes a slice of some heads x of token y, and every kSplits-th stretch of kWarps
/// pages from stretch z on. `states` is [token][slice][head][split], and `counters` [token][x].
template <class T, int HeadSize, bool Coded>
__global__ void __launch_bounds__(kWarps* kWarp)
    attend_token(AttentionCall call, int first_row, State<kSliceSize<HeadSize>>* states,
                 uint32_t* counters) {
  constexpr int kSlice = kSliceSize<HeadSize>;
  constexpr int kSlices = HeadSize / kSlice;
  admit_next_kernel();
  const int slice = static_cast<int>(blockIdx.x) % kSlices;
  const int task = static_cast<int>(blockIdx.x) / kSlices;
  const int group = group_of(call);
  const int kv_head = task % call.keys.heads;
  const int skipped = task / call.keys.heads * kBlockQueries;
  const int first_head = kv_head * group + skipped;
  const int heads = min(kBlockQueries, group - skipped);
  const int row = first_row + static_cast<int>(blockIdx.y);
  const int split = static_cast<int>(blockIdx.z);

  const Place place = call.places[row];
  const int first_page = first_visible(place.position, call.window) / kPageTokens;
  const int end_page = place.position / kPageTokens + 1;
  const int splits = min(kSplits, ceil_div(end_page - first_page, kWarps));
  if (split >= splits) return;
  const auto ask_for = [&](int index) {
    if (index >= end_page) return 0;
    const int page = page_of<Coded>(call, row, place, index);
    if (Coded && call.coded.is_read(place.position, index)) {
      prefetch_by_warp(call.coded.head(call.keys, kv::Part::kKeys, page, kv_head).data,
                       call.coded.head_bytes(call.keys));
      return page;
    }
    prefetch_by_warp(head_in_page(call.keys, page, kv_head), head_bytes(call.keys));
    prefetch_by_warp(head_in_page(call.values, page, kv_head), head_bytes(call.values));
    return page;
  };
  int index = first_page + split * kWarps + warp_id();
  int next_page = ask_for(index);
  wait_for_inputs();

  WarpAttention<T, HeadSize, 1, Coded> attention{slice * kSlice};
  const int query = lane_id() / 4;
  if (query < heads) attention.set_query(0, call, row, first_head + query, place.position);
  for (; index < end_page; index += kSplits * kWarps) {
    const int page = next_page;
    next_page = ask_for(index + kSplits * kWarps);
    attention.add_page(call, page, kv_head, index, place.position + 1);
  }

  auto* of_warps = reinterpret_cast<State<kSlice>*>(dynamic_shared());
  const float mass = reduce_lanes<4>(attention.mass[0], Sum());
  if (query < heads) {
    State<kSlice>& own = of_warps[query * kWarps + warp_id()];
    attention.for_each_sum(0, [&](int element, float sum) { own.sums[element] = sum; });
    if (lane_id() % 4 == 0) {
      own.peak = attention.peak[0];
      own.mass = mass;
    }
  }
  __syncthreads();

  const int size = call.keys.head_size;
  const auto write = [&](int head, int at, const Merged& merged) {
    const int element = slice * kSlice + at;
    if (element >= size) return;
    store(call.out, row, (first_head + head) * size + element, merged.sum / merged.mass);
  };
  states +=
      ((int64_t{blockIdx.y} * kSlices + slice) * group * call.keys.heads + first_head) * kSplits;
  for (int i = thread_id(); i < heads * kSlice; i += block_threads()) {
    const int head = i / kSlice;
    const Merged merged = merge<kWarps>(of_warps + head * kWarps, kWarps, i % kSlice);
    if (splits == 1) {
      write(head, i % kSlice, merged);
      continue;
    }
    State<kSlice>& state = states[head * kSplits + split];
    state.sums[i % kSlice] = merged.sum;
    if (i % kSlice == 0) {
      state.peak = merged.peak;
      state.mass = merged.mass;
    }
  }
  if (splits == 1 || !arrives_last(&counters[blockIdx.y * gridDim.x + blockIdx.x], splits)) return;
  for (int i = thread_id(); i < heads * kSlice; i += block_threads()) {
    const int head = i / kSlice;
    write(head, i % kSlice, merge<kSplits>(states + head * kSplits, splits, i % kSlice));
  }
}

template <class T, int HeadSize, bool Coded>
void attend(Context& context, const AttentionCall& call) {
  constexpr int kSlice = kSliceSize<HeadSize>;
  constexpr int kSlices = HeadSize / kSlice;
  Gpu& gpu = context.gpu;
  const int heads = call.queries.width / call.keys.head_size;
  const int group = heads / call.keys.heads;
  const int singles = call.queries.count - (context.blas ? call.prompt_rows : 0);
  for (int first = 0; first < singles; first += kLaunchTokens) {
    const dim3 blocks(kSlices * call.keys.heads * ceil_div(group, kBlockQueries),
                      std::min(kLaunchTokens, singles - first), kSplits);
    launch(
        gpu, attend_token<T, HeadSize, Coded>, blocks, kWarps * kWarp,
        std::min(group, kBlockQueries) * kWarps * static_cast<int>(sizeof(State<kSlice>)), call,
        first,
        context.floats.reserve<State<kSlice>>(gpu, int64_t{blocks.y} * kSlices * heads * kSplits),
        context.counters.reserve<uint32_t>(gpu, int64_t{blocks.x} * kLaunchTokens));
  }
  if (singles == call.queries.count) return;
  launch(gpu, attend_runs<T, HeadSize, Coded>,
         dim3(call.keys.heads, ceil_div(call.run_count * group, kWarps), kSlices), kWarps * kWarp,
         0, call);
}

/// Kernels that read codes are slow to compile, so there are few. They choose the code page by
/// page, F32 has none, and for the rare heads of 512 they serve exact caches too.
template <class T, int HeadSize>
void attend(Context& context, const AttentionCall& call) {
  constexpr bool kMayBeCoded = sizeof(T) == 2;
  if constexpr (HeadSize < kMaxHeadSize) {
    if (call.coded.format == KvFormat::kExact) return attend<T, HeadSize, false>(context, call);
  }
  attend<T, HeadSize, kMayBeCoded>(context, call);
}

}  // namespace

int cache_head_bytes(const Cache& cache) { return head_bytes(cache); }

void attention(Context& context, const AttentionCall& call) {
  with_type(call.keys.dtype, [&]<class T>(T) {
    const int size = padded_head_size(call.keys);
    if (size == 64) return attend<T, 64>(context, call);
    if (size == 128) return attend<T, 128>(context, call);
    if (size == 256) return attend<T, 256>(context, call);
    return attend<T, kMaxHeadSize>(context, call);
  });
}

}  // namespace tare::cuda
