// The gated delta rule on a GPU.
//
// In decoding, a block keeps one head's matrix in registers and does all of a span. A prompt
// would leave most of the device idle that way, so there the three steps are kernels of their own:
// tokens are prepared and finished all at once, and the recurrence between is split by columns.
#include "kernels/delta/cuda/delta.cuh"

#include "kernels/delta/delta.h"

namespace tare::cuda {
namespace {

constexpr int kLeastParallelRows = 16;  // Fewer do not repay three more launches.
constexpr int kTokenWarps = 8;
constexpr int kScanColumns = 2;  // Of a thread. A block has kDeltaBlock.
constexpr int kScanThreads = kDeltaBlock / kScanColumns * kSharers;
constexpr int kMostScans = 8;               // Passages that are scanned side by side.
constexpr int64_t kWindowBytes = 24 << 20;  // Of prepared tokens, which should stay in L2.

/// Whether the parallel form takes a span. It replays no tokens, since those have no rows.
__device__ __forceinline__ bool is_parallel(const DeltaCall& call, const SequenceSpan& span) {
  return span.first_row >= call.mixed.count - call.prefill_rows && span.start == span.position;
}

/// Stores the matrix wherever the span wants that of the tokens before `at`.
template <int Columns>
__device__ __forceinline__ void save_if_wanted(const DeltaHead& head, int at,
                                               MatrixShard<Columns>& share) {
  if (at == head.span.keep) share.save(head.shape, head.matrix(head.span.target));
  if (at == head.span.snapshot_at) share.save(head.shape, head.matrix(head.span.snapshot));
}

template <bool IsMamba>
__device__ __forceinline__ void run_span(const DeltaHead& head) {
  __shared__ Prepared tokens[kChunkTokens];
  const SequenceSpan& span = head.span;
  MatrixShard<4> share{static_cast<int>(threadIdx.x / kSharers * 4)};
  if (span.start > 0) share.load(head.shape, head.matrix(span.source));
  for (int at = span.start;;) {
    save_if_wanted(head, at, share);
    if (at == span.end) return;

    const int count = head.chunk_end(at, kChunkTokens) - at;
    for (int task = warp_id(); task < 3 * count; task += block_warps()) {
      prepare(head, at + task / 3, task % 3, tokens[task / 3]);
    }
    __syncthreads();
    for (int i = 0; i < count; ++i) {
      const Quad result = share.apply<IsMamba>(tokens[i]);
      __syncwarp();
      if (lane_id() % kSharers == 0) share.value_of(tokens[i]) = result;
    }
    __syncthreads();
    for (int i = warp_id(); i < count; i += block_warps()) {
      if (at + i >= span.position) finish(head, at + i, tokens[i]);
    }
    __syncthreads();
    at += count;
  }
}

/// Block (x, y) takes head x of span y. It comes last, and fills the rings of every span.
template <bool IsMamba>
__global__ void __launch_bounds__(kMaxDeltaHeadSize / 4 * kSharers, 1)
    run_head(const __grid_constant__ DeltaCall call) {
  admit_next_kernel();
  wait_for_inputs();
  const DeltaHead head(call, static_cast<int>(blockIdx.y), static_cast<int>(blockIdx.x));
  const SequenceSpan& span = head.span;
  if (!is_parallel(call, span)) run_span<IsMamba>(head);
  if (span.snapshot_at >= span.start && span.snapshot_at <= span.end) {
    head.remember(span.snapshot, span.snapshot_at, span.snapshot_at, thread_id(), block_threads());
    __syncthreads();
  }
  head.remember(span.target, span.keep, span.end, thread_id(), block_threads());
}

/// Some consecutive rows of prompts, on their way through the parallel form.
struct RowWindow {
  int first;
  int end;
  Prepared* tokens;  ///< [row - first][value head]
  float* entering;   ///< The matrices of the span that began before these rows.
  float* leaving;    ///< Those of the one that goes on after them.

  [[nodiscard]] __device__ Prepared& token(const DeltaHead& head, int position) const {
    return tokens[(head.row(position) - first) * head.shape.value_heads + head.index];
  }
};

__device__ __forceinline__ int span_of(const DeltaCall& call, int row) {
  int first = 0;
  for (int last = call.span_count - 1; first < last;) {
    const int middle = (first + last + 1) / 2;
    if (call.spans[middle].first_row <= row) {
      first = middle;
    } else {
      last = middle - 1;
    }
  }
  return first;
}

/// A warp prepares, or finishes, one head of the window's row x.
template <bool Prepares>
__global__ void __launch_bounds__(kTokenWarps* kWarp)
    run_tokens(const __grid_constant__ DeltaCall call, RowWindow window) {
  // The scan's few blocks, if admitted early, would crowd the multiprocessors that are free first.
  if constexpr (!Prepares) admit_next_kernel();
  wait_for_inputs();
  const int row = window.first + static_cast<int>(blockIdx.x);
  const int index = static_cast<int>(blockIdx.y) * kTokenWarps + warp_id();
  if (index >= call.shape.value_heads) return;
  const DeltaHead head(call, span_of(call, row), index);
  if (!is_parallel(call, head.span)) return;
  const int position = head.span.position + row - head.span.first_row;
  if constexpr (Prepares) {
    prepare(head, position, static_cast<int>(blockIdx.z), window.token(head, position));
  } else {
    finish(head, position, window.token(head, position));
  }
}

/// Starts to copy a chunk of tokens into shared memory. Of their values, it takes only the block's
/// own columns, since other blocks are overwriting theirs.
__device__ __forceinline__ void fetch_chunk(const DeltaHead& head, const RowWindow& window, int at,
                                            int end, Prepared* to) {
  constexpr int kPartQuads = kMaxDeltaHeadSize / 4;
  constexpr int kOwnQuads = kDeltaBlock / 4;
  const int own = DeltaShape::kValue * kPartQuads + static_cast<int>(blockIdx.y) * kOwnQuads;
  const int last = lane_id() < kOwnQuads ? own + lane_id() : sizeof(Prepared) / sizeof(Quad) - 1;
  for (int i = warp_id(); i < min(kChunkTokens, end - at); i += kScanThreads / kWarp) {
    const auto copy = [&](int quad) {
      copy_async(reinterpret_cast<Quad*>(to + i) + quad,
                 reinterpret_cast<const Quad*>(&window.token(head, at + i)) + quad);
    };
    copy(DeltaShape::kQuery * kPartQuads + lane_id());
    copy(DeltaShape::kKey * kPartQuads + lane_id());
    if (lane_id() <= kOwnQuads) copy(last);
  }
  commit_copies();
}

/// The recurrence over a span's tokens in the window. Their results replace their values.
template <bool IsMamba>
__device__ __forceinline__ void scan_span(const DeltaHead& head, const RowWindow& window) {
  const SequenceSpan& span = head.span;
  const int first = span.position + max(window.first - span.first_row, 0);
  const int end = min(span.end, span.position + window.end - span.first_row);
  const int64_t carried = int64_t{head.index} * head.shape.matrix_size();
  Prepared* chunk = reinterpret_cast<Prepared*>(dynamic_shared());
  Prepared* next_chunk = chunk + kChunkTokens;
  __syncthreads();  // The last span's chunks have been read.
  fetch_chunk(head, window, first, end, chunk);

  MatrixShard<kScanColumns> share{
      static_cast<int>(blockIdx.y * kDeltaBlock + threadIdx.x / kSharers * kScanColumns)};
  if (first > 0) {
    share.load(head.shape,
               first > span.start ? window.entering + carried : head.matrix(span.source));
  }
  for (int at = first; at < end;) {
    const int chunk_start = at;
    const int chunk_end = min(end, at + kChunkTokens);
    wait_for_copies<0>();
    __syncthreads();
    fetch_chunk(head, window, chunk_end, end, next_chunk);
    while (at < chunk_end) {
      save_if_wanted(head, at, share);
      const int stop = head.chunk_end(at, chunk_end - at);
#pragma unroll 4
      for (; at < stop; ++at) {
        const auto result = share.apply<IsMamba>(chunk[at - chunk_start]);
        if (lane_id() % kSharers == 0) share.value_of(window.token(head, at)) = result;
      }
    }
    Prepared* const spent = chunk;
    chunk = next_chunk;
    next_chunk = spent;
  }
  if (end < span.end) return share.save(head.shape, window.leaving + carried);
  save_if_wanted(head, end, share);
}

/// Block (x, y, z) takes columns y of head x, in every gridDim.z-th span of the window from z
/// on.
template <bool IsMamba>
__global__ void __launch_bounds__(kScanThreads, 1)
    scan_columns(const __grid_constant__ DeltaCall call, RowWindow window) {
  admit_next_kernel();
  wait_for_inputs();
  for (int index = span_of(call, window.first) + static_cast<int>(blockIdx.z);
       index < call.span_count && call.spans[index].first_row < window.end;
       index += static_cast<int>(gridDim.z)) {
    const DeltaHead head(call, index, static_cast<int>(blockIdx.x));
    if (is_parallel(call, head.span)) scan_span<IsMamba>(head, window);
  }
}

void run_in_parallel(dev::Cuda& device, const DeltaCall& call) {
  Gpu& gpu = device.gpu;
  const int heads = call.shape.value_heads;
  const int64_t row_bytes = heads * int64_t{sizeof(Prepared)};
  const int64_t room = std::min(kWindowBytes, int64_t{gpu.cache_bytes} / 2);
  const auto rows = static_cast<int>(std::clamp<int64_t>(room / row_bytes, 1, call.prefill_rows));
  const int64_t matrices = int64_t{heads} * call.shape.matrix_size();
  auto* scratch = device.floats.reserve<float>(gpu, 2 * matrices + rows * row_bytes / 4);
  RowWindow window{0, call.mixed.count - call.prefill_rows,
                   reinterpret_cast<Prepared*>(scratch + 2 * matrices), scratch,
                   scratch + matrices};
  while (window.end < call.mixed.count) {
    window.first = std::exchange(window.end, std::min(window.end + rows, call.mixed.count));
    std::swap(window.entering, window.leaving);
    const dim3 tokens(window.end - window.first, ceil_div(heads, kTokenWarps));
    launch(gpu, run_tokens<true>, dim3(tokens.x, tokens.y, DeltaShape::kValue + 1),
           kTokenWarps * kWarp, 0, call, window);
    launch(gpu, call.shape.is_mamba ? scan_columns<true> : scan_columns<false>,
           dim3(heads, ceil_div(call.shape.value_size, kDeltaBlock),
                std::min(call.span_count, kMostScans)),
           kScanThreads, 2 * kChunkTokens * sizeof(Prepared), call, window);
    launch(gpu, run_tokens<false>, tokens, kTokenWarps * kWarp, 0, call, window);
  }
}

}  // namespace

void delta(dev::Cuda& device, const DeltaCall& call) {
  DeltaCall rest = call;
  if (device.features.has(Feature::kParallelDelta) && call.prefill_rows >= kLeastParallelRows) {
    run_in_parallel(device, call);
  } else {
    rest.prefill_rows = 0;
  }
  const int threads = round_up(call.shape.value_size, kDeltaBlock) / 4 * kSharers;
  launch(device.gpu, call.shape.is_mamba ? run_head<true> : run_head<false>,
         dim3(call.shape.value_heads, call.span_count), threads, 0, rest);
}

/// As in MatrixShard::with_memory.
int index_in_state(dev::Cuda& /*device*/, const DeltaShape& shape, int row, int column) {
  const int row_of_share = row / kDeltaBlock * 4 + row % 4;
  const int sharer = row % kDeltaBlock / 4;
  return row_of_share * round_up(shape.value_size, kDeltaBlock) * kSharers +
         (column / 4 * kSharers + sharer) * 4 + column % 4;
}

}  // namespace tare::cuda
