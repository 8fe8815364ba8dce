// Attention on a GPU, and its decoding kernel. One token cannot fill the device, so its pages are
// split among warps and blocks, by position and shape alone, and their states are merged in order.
#include "device/blocks.cuh"
#include "kernels/attention/attention.h"
#include "kernels/attention/cuda/prefill.h"
#include "kernels/attention/cuda/softmax.cuh"
#include "kernels/rows/cuda/element.cuh"

namespace tare::cuda {
namespace {

constexpr int kWarps = 6;  // Two such blocks leave a thread 168 registers.
constexpr int kMostSplits = 32;
constexpr int kLaunchTokens = 128;
constexpr int64_t kStateBytes = 48 << 20;

/// What a long context is split for, over all its heads. Codes take more arithmetic for each byte.
template <bool Coded>
constexpr int kBlocksPerToken = Coded ? 256 : 128;

/// While one block of a multiprocessor merges, the other reads.
template <class T, int HeadSize>
constexpr int kResidentBlocks = HeadSize * sizeof(T) <= 256 ? 2 : 1;

/// One query's softmax over some of its pages.
template <int Size>
struct State {
  float sums[Size];
  float peak;
  float mass;
};

struct Merged {
  float sum = 0;
  float peak = kNoPeak;
  float mass = 0;
};

/// Merges one element of `count` states, in order. The loads of a Batch start at once.
template <int Batch, int Size>
__device__ __forceinline__ Merged merge(const volatile State<Size>* states, int count,
                                        int element) {
  Merged all;
#pragma unroll 1
  for (; count > 0; count -= Batch, states += Batch) {
    Merged parts[Batch + 1] = {all};
#pragma unroll
    for (int i = 0; i < Batch; ++i) {
      if (i < count) parts[i + 1] = {states[i].sums[element], states[i].peak, states[i].mass};
    }
    all = {};
#pragma unroll
    for (const Merged& part : parts) all.peak = fmaxf(all.peak, part.peak);
#pragma unroll
    for (const Merged& part : parts) {
      const float take = exp2f(part.peak - all.peak);
      all.sum = fmaf(part.sum, take, all.sum);
      all.mass = fmaf(part.mass, take, all.mass);
    }
  }
  return all;
}

/// The rows of one launch of `attend_tokens`. A task is a slice of at most kWarpQueries heads that
/// share a KV head, and a work item is one split of one task of a token.
template <int Slice>
struct Decoding {
  int first_row;
  int tokens;
  int group;
  int tasks;  ///< Of each token.
  int most_splits;
  State<Slice>* states;  ///< [token][slice][head][split]
  uint32_t* counters;    ///< [token][task]
};

/// The pages that a token sees. Each kWarps of them are a stretch, and stretches are dealt to the
/// splits in turn.
struct PageRange {
  __device__ PageRange(int position, int window, int end_seen)
      : first(first_visible(position, window) / kPageTokens),
        end((end_seen - 1) / kPageTokens + 1) {}

  /// Their number grows as the root of the context's length, so that a long one has few merges.
  [[nodiscard]] __device__ int splits(int most) const {
    const int stretches = ceil_div(end - first, kWarps);
    int rounds = 1;
    while (8 * rounds * rounds < stretches) ++rounds;
    return min(most, ceil_div(stretches, rounds));
  }

  int first;
  int end;
};

/// Asks for page `index` of the token in `row`, in whichever pool that token reads it from.
template <bool Coded>
__device__ __forceinline__ int prefetch_page(const AttentionCall& call, int row,
                                             TokenPosition place, int kv_head, int index) {
  if (Coded && call.coded.is_read(place.position, index)) {
    const int page = call.coded.places[row].pages[index];
    prefetch_by_warp(call.coded.head(call.keys, kv::Part::kKeys, page, kv_head).data,
                     call.coded.head_bytes(call.keys));
    return page;
  }
  const int page = place.pages[index];
  prefetch_by_warp(head_in_page(call.keys, page, kv_head), head_bytes(call.keys));
  prefetch_by_warp(head_in_page(call.values, page, kv_head), head_bytes(call.values));
  return page;
}

/// A block's work item. It lies in shared memory, where it costs the loop over pages no register.
struct Item {
  int token;
  int earlier;  ///< The splits of the tokens before it.
  int task;
  int split;
  int splits;
  int slice;
  int kv_head;
  int first_head;
  int heads;
};

/// Moves on to the item of that number, or past the last token if there is none.
template <int HeadSize, int Slice>
__device__ __forceinline__ void find_item(const AttentionCall& call, const Decoding<Slice>& work,
                                          const int* splits, int number, Item& item) {
  constexpr int kSlices = HeadSize / Slice;
  const int split = number / work.tasks;
  int token = item.token;
  int earlier = item.earlier;
  while (token < work.tokens && split >= earlier + splits[token]) earlier += splits[token++];
  const int task = number % work.tasks;
  const int kv_head = task / kSlices % call.keys.heads;
  const int skipped = task / kSlices / call.keys.heads * kWarpQueries;
  item = {.token = token,
          .earlier = earlier,
          .task = task,
          .split = split - earlier,
          .splits = splits[min(token, work.tokens - 1)],
          .slice = task % kSlices,
          .kv_head = kv_head,
          .first_head = kv_head * work.group + skipped,
          .heads = min(kWarpQueries, work.group - skipped)};
}

/// The last of a task's splits to finish merges them all.
template <class T, int HeadSize, bool Coded, int Slice>
__device__ __forceinline__ void attend_split(const AttentionCall& call, const Decoding<Slice>& work,
                                             const Item& item) {
  constexpr int kSlices = HeadSize / Slice;
  const auto row = [&] { return work.first_row + item.token; };
  const TokenPosition place = call.places[row()];
  using Attention = WarpAttention<T, HeadSize, Coded>;
  const PageRange pages(place.position, call.window, Attention::end_seen(call, place.position));
  const auto ask_for = [&](int index) {
    return index < pages.end ? prefetch_page<Coded>(call, row(), place, item.kv_head, index) : 0;
  };
  int index = pages.first + item.split * kWarps + warp_id();
  int next_page = ask_for(index);
  wait_for_inputs();

  Attention attention{item.slice * Slice};
  const int query = lane_id() / 4;
  if (query < item.heads) attention.set_query(call, row(), item.first_head + query, place.position);
  for (; index < pages.end; index += item.splits * kWarps) {
    const int page = next_page;
    next_page = ask_for(index + item.splits * kWarps);
    attention.add_page(call, page, item.kv_head, index, Attention::end_seen(call, place.position));
  }

  auto* of_warps = reinterpret_cast<State<Slice>*>(dynamic_shared());  // [head][warp]
  const float own_mass = reduce_lanes<4>(attention.mass, Sum());
  if (query < item.heads && lane_id() % 4 == 0) {
    of_warps[query * kWarps + warp_id()].peak = attention.peak;
    of_warps[query * kWarps + warp_id()].mass = own_mass;
  }
#pragma unroll
  for (int which = 0; which < 2; ++which) {
    if (attention.summed_query(which) >= item.heads) continue;
    float* sums = of_warps[attention.summed_query(which) * kWarps + warp_id()].sums;
    attention.for_each_sum(which, [&](int element, float sum) { sums[element] = sum; });
  }
  __syncthreads();

  const int size = call.head_size();
  const auto write = [&](int head, int at, const Merged& merged) {
    const int element = item.slice * Slice + at;
    if (element >= size) return;
    const float mass = merged.mass + sink_weight(call, item.first_head + head, merged.peak);
    store(call.out, row(), (item.first_head + head) * size + element, merged.sum / mass);
  };
  State<Slice>* states =
      work.states +
      ((item.token * kSlices + item.slice) * work.group * call.keys.heads + item.first_head) *
          work.most_splits;
  for (int i = thread_id(); i < item.heads * Slice; i += block_threads()) {
    const int head = i / Slice;
    const Merged merged = merge<kWarps>(of_warps + head * kWarps, kWarps, i % Slice);
    if (item.splits == 1) {
      write(head, i % Slice, merged);
      continue;
    }
    State<Slice>& state = states[head * work.most_splits + item.split];
    state.sums[i % Slice] = merged.sum;
    if (i % Slice == 0) {
      state.peak = merged.peak;
      state.mass = merged.mass;
    }
  }
  if (item.splits == 1 ||
      !arrives_last(&work.counters[item.token * work.tasks + item.task], item.splits))
    return;
  for (int i = thread_id(); i < item.heads * Slice; i += block_threads()) {
    const int head = i / Slice;
    write(head, i % Slice, merge<16>(states + head * work.most_splits, item.splits, i % Slice));
  }
}

/// A persistent grid, whose blocks take the work items in turn. They count those from the tokens'
/// positions, so that one recorded launch serves every step.
template <class T, int HeadSize, bool Coded>
__global__ void __launch_bounds__(kWarps* kWarp, kResidentBlocks<T, HeadSize>)
    attend_tokens(const __grid_constant__ AttentionCall call,
                  const __grid_constant__ Decoding<kSliceSize<HeadSize>> work) {
  static_assert(kLaunchTokens <= kWarps * kWarp);
  __shared__ int splits[kLaunchTokens];
  __shared__ Item item;
  admit_next_kernel();
  if (thread_id() < work.tokens) {
    const int position = call.places[work.first_row + thread_id()].position;
    const PageRange pages(position, call.window,
                          WarpAttention<T, HeadSize, Coded>::end_seen(call, position));
    splits[thread_id()] = pages.splits(work.most_splits);
  }
  if (thread_id() == 0) item = {};
  for (int number = static_cast<int>(blockIdx.x);; number += static_cast<int>(gridDim.x)) {
    __syncthreads();
    if (thread_id() == 0) find_item<HeadSize>(call, work, splits, number, item);
    __syncthreads();
    if (item.token == work.tokens) return;
    attend_split<T, HeadSize, Coded>(call, work, item);
  }
}

template <class T, int HeadSize, bool Coded>
void decode(dev::Cuda& device, const AttentionCall& call, int rows) {
  constexpr int kSlice = kSliceSize<HeadSize>;
  constexpr int kSlices = HeadSize / kSlice;
  constexpr int kBytes = sizeof(State<kSlice>);
  Gpu& gpu = device.gpu;
  const int group = call.group();
  const int tasks = kSlices * call.keys.heads * ceil_div(group, kWarpQueries);
  const int most_splits = std::min(kMostSplits, ceil_div(kBlocksPerToken<Coded>, tasks));
  const int64_t states = int64_t{kSlices} * call.keys.heads * group * most_splits;
  const auto room = static_cast<int>(kStateBytes / (states * kBytes));
  const int step = ceil_div(rows, ceil_div(rows, std::clamp(room, 1, kLaunchTokens)));
  for (int first = 0; first < rows; first += step) {
    const int tokens = std::min(step, rows - first);
    const Decoding<kSlice> work{first,
                                tokens,
                                group,
                                tasks,
                                most_splits,
                                device.floats.reserve<State<kSlice>>(gpu, step * states),
                                device.counters.reserve<uint32_t>(gpu, int64_t{step} * tasks)};
    launch(
        gpu, attend_tokens<T, HeadSize, Coded>,
        std::min(tokens * tasks * most_splits, gpu.multiprocessors * kResidentBlocks<T, HeadSize>),
        kWarps * kWarp, std::min(group, kWarpQueries) * kWarps * kBytes, call, work);
  }
}

}  // namespace

int64_t page_bytes(dev::Cuda& /*device*/, const Cache& cache) {
  return int64_t{cache.heads} * head_bytes(cache);
}

void attention(dev::Cuda& device, const AttentionCall& call) {
  if (call.keys.is_latent) {
    return with_type(call.keys.dtype, [&]<class T>(T) {
      decode<T, kMaxLatentSize, false>(device, call, call.queries.count);
    });
  }
  const int prefilled = can_prefill(device, call) ? call.prefill_rows : 0;
  if (const int rows = call.queries.count - prefilled; rows > 0) {
    with_type_and_size(call.keys, [&]<class T, int HeadSize>() {
      // Kernels that read codes are slow to compile, so there are few. They choose the code page
      // by page, F32 has none, and for the rare heads of 512 they serve exact caches too.
      if constexpr (HeadSize < kMaxHeadSize) {
        if (call.coded.format == KvFormat::kExact) {
          return decode<T, HeadSize, false>(device, call, rows);
        }
      }
      decode<T, HeadSize, sizeof(T) == 2>(device, call, rows);
    });
  }
  if (prefilled > 0) prefill(device, call);
}

}  // namespace tare::cuda
