// Prefill attention, after FlashAttention. The queries of one KV head are numbered token by token,
// and a block takes 128 of them through the tiles of their keys and values.
#include "kernels/attention/cuda/prefill.h"

#include "kernels/attention/cuda/query_fragment.cuh"
#include "kernels/rows/cuda/element.cuh"

namespace tare::cuda {
namespace {

constexpr int kPrefillWarps = 2 * kWarpgroupWarps;
constexpr int kBlockQueries = 16 * kPrefillWarps;

/// The rows from `row` on that continue its sequence, up to `last` at most. Without a causal
/// mask, they stand in for its last tokens.
__device__ __forceinline__ TokenSpan span_from(const AttentionCall& call, int row, int last) {
  const TokenPosition place = call.places[row];
  int known = row;
  for (int tried = last; known < last; tried = (known + last + 1) / 2) {
    const TokenPosition other = call.places[tried];
    if (other.pages == place.pages && other.position == call.last_seen(place, tried - row)) {
      known = tried;
    } else {
      last = tried - 1;
    }
  }
  const int position = warp_uniform(call.last_seen(place, known - row) - (known - row));
  return {row, position, position + warp_uniform(known) - row + 1,
          first_visible(position, call.window), call.coded.format != KvFormat::kExact};
}

/// A block's share of the call. Query number q is head q % group, among those of its KV head, of
/// the token in row q / group.
struct PrefillTask {
  int group;
  int kv_head;
  int slice;
  int first_query;
};

/// Where one of a lane's two queries is. One outside the span stands in for the nearest token's.
struct OwnQuery {
  __device__ OwnQuery(const AttentionCall& call, const PrefillTask& task, const TokenSpan& span,
                      int half) {
    // Hidden behind a shuffle, this is found again when needed, and holds no register meanwhile.
    const int query = warp_uniform(task.first_query + warp_id() * 16) + half * 8 + lane_id() / 4;
    row = min(max(query / task.group, span.row), span.end_row() - 1);
    column = (task.kv_head * task.group + query % task.group) * call.keys.head_size;
    is_in_span = row == query / task.group;
  }

  int row;
  int column;
  bool is_in_span;
};

template <bool Wgmma>
__device__ __forceinline__ void meet_for_tile() {
  wait_for_copies<kTileStages - 2>();
  if constexpr (Wgmma) fence_async_proxy();
  sync_block_from_anywhere();
}

/// The two warpgroups meet once a visit, at opposite ends of the softmax, so that each has the
/// tensor cores while the other exponentiates. Between meetings n and n + 1, both read only the
/// keys of visit n and the values of visit n - 1, and the ring's other stages are being filled.
template <class T, int HeadSize, bool Wgmma>
__device__ __forceinline__ void attend_span(const AttentionCall& call, const PrefillTask& task,
                                            const TokenSpan& span,
                                            TileLoader<T, HeadSize>& loader) {
  using Tile = KvTile<HeadSize>;
  QueryFragment<T, HeadSize, Wgmma> queries;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const OwnQuery own(call, task, span, half);
    queries.set_query(half, call.queries.row<T>(own.row) + own.column, call.keys.head_size,
                      call.is_causal ? span.position + own.row - span.row : span.end - 1);
  }
  const int seen_by_all = first_visible(span.end - 1, call.window);
  meet_for_tile<Wgmma>();
  queries.template multiply<true, false>(Tile::keys(0), 0);
  int stage = 0;
  for (TileVisit<Tile::kTokens> visit(span);; stage = Tile::after(stage)) {
    if (!loader.brings_keys()) meet_for_tile<Wgmma>();
    loader.load_next();
    if (call.cap > 0) queries.apply(Cap(call));
    if (visit.start < seen_by_all || visit.start + Tile::kTokens > span.position) {
      queries.mask(call.window, visit);
    }
    queries.exponentiate(call.scale * kLog2E);
    if (loader.brings_keys()) meet_for_tile<Wgmma>();
    visit.advance(span);
    // wgmma runs both products as one group. For mma.sync that would take too many registers.
    if (!Wgmma || visit.is_over(span))
      queries.template multiply<false, true>(0, Tile::values(stage));
    if (visit.is_over(span)) break;
    queries.template multiply<true, Wgmma>(Tile::keys(Tile::after(stage)), Tile::values(stage));
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const OwnQuery own(call, task, span, half);
    const int skipped = task.slice * Tile::kSlice;
    queries.write(half, call, own.row, own.column + skipped,
                  own.is_in_span ? call.keys.head_size - skipped : 0);
  }
}

/// The same for a warp that has no query in the span.
template <class T, int HeadSize, bool Wgmma>
__device__ __forceinline__ void only_load(const TokenSpan& span, TileLoader<T, HeadSize>& loader) {
  meet_for_tile<Wgmma>();
  for (TileVisit<KvTile<HeadSize>::kTokens> visit(span); !visit.is_over(span);
       visit.advance(span)) {
    if (!loader.brings_keys()) meet_for_tile<Wgmma>();
    loader.load_next();
    if (loader.brings_keys()) meet_for_tile<Wgmma>();
  }
}

/// Blocks are numbered by queries, the last and longest first, then by KV head, then by slice. One
/// whose queries belong to several sequences takes those in turn.
template <class T, int HeadSize, bool Wgmma>
__global__ void __launch_bounds__(kPrefillWarps* kWarp, 1)
    attend_tiles(const __grid_constant__ AttentionCall call, int group) {
  admit_next_kernel();
  wait_for_inputs();
  if constexpr (!Wgmma || kHasWgmma) {
    constexpr int kSlices = HeadSize / KvTile<HeadSize>::kSlice;
    constexpr int kTogether = Wgmma ? kWarpgroupWarps : 1;  // The warps of one product.
    const int block = static_cast<int>(gridDim.x - 1 - blockIdx.x);
    const PrefillTask task{group, block / kSlices % call.keys.heads, block % kSlices,
                           (call.queries.count - call.prefill_rows) * group +
                               block / kSlices / call.keys.heads * kBlockQueries};
    const int last_row =
        min((task.first_query + kBlockQueries - 1) / group, call.queries.count - 1);
    for (int row = task.first_query / group; row <= last_row;) {
      const TokenSpan span = span_from(call, row, last_row);
      TileLoader<T, HeadSize> loader(call, span, task.kv_head, task.slice);
      sync_block_from_anywhere();  // The last span's tiles have been read.
#pragma unroll 1
      for (int stage = 1; stage < kTileStages; ++stage) loader.load_next();
      const int lowest = task.first_query + warp_uniform(warp_id() / kTogether) * kTogether * 16;
      if (lowest < span.end_row() * group && lowest + kTogether * 16 > row * group) {
        attend_span<T, HeadSize, Wgmma>(call, task, span, loader);
      } else {
        only_load<T, HeadSize, Wgmma>(span, loader);
      }
      row = span.end_row();
    }
  }
}

/// For F32, which the tensor cores would round, and for the largest heads. A warp takes slice z of
/// eight queries of one run, and reads global memory. Neighbours share a KV head, and so the
/// first-level cache.
template <class T, int HeadSize>
__global__ void __launch_bounds__(kPrefillWarps* kWarp, 1) attend_runs(AttentionCall call) {
  wait_for_inputs();
  const int group = call.group();
  const int run_warps = group * kQueryTileTokens / kWarpQueries;
  const int task = static_cast<int>(blockIdx.x) * kPrefillWarps + warp_id();
  if (task >= call.tile_count * run_warps) return;
  const QueryTile run =
      call.tiles[call.tile_count - 1 - task / run_warps];  // The longest go first.
  const int first = task % run_warps * kWarpQueries;
  if (first >= run.count * group) return;
  const int kv_head = static_cast<int>(blockIdx.y);
  const TokenPosition place = call.places[run.first];

  WarpAttention<T, HeadSize, sizeof(T) == 2> attention{static_cast<int>(blockIdx.z) *
                                                       kSliceSize<HeadSize>};
  if (const int query = first + lane_id() / 4; query < run.count * group) {
    attention.set_query(call, run.first + query / group, kv_head * group + query % group,
                        call.last_seen(place, query / group));
  }
  const int written = call.last_seen(place, run.count - 1) + 1;
  for (int index = first_visible(place.position, call.window) / kPageTokens;
       index * kPageTokens < written; ++index) {
    const bool is_coded = call.coded.is_read(place.position, index);
    const int page = (is_coded ? call.coded.places[run.first].pages : place.pages)[index];
    attention.add_page(call, page, kv_head, index, written);
  }
  const float mass = reduce_lanes<4>(attention.mass, Sum());
#pragma unroll
  for (int which = 0; which < 2; ++which) {
    const int query = first + attention.summed_query(which);
    const float sunk = sink_weight(call, kv_head * group + query % group,
                                   attention.of_summed_query(which, attention.peak));
    const float scale = 1 / (attention.of_summed_query(which, mass) + sunk);
    attention.for_each_sum(which, [&](int at, float sum) {
      const int element = attention.first_value + at;
      if (query >= run.count * group || element >= call.keys.head_size) return;
      store(call.out, run.first + query / group,
            (kv_head * group + query % group) * call.keys.head_size + element, sum * scale);
    });
  }
}

}  // namespace

bool can_prefill(const dev::Cuda& device, const AttentionCall& call) {
  return device.features.has(Feature::kTiledAttention) && call.keys.head_size % 2 == 0;
}

void prefill(dev::Cuda& device, const AttentionCall& call) {
  Gpu& gpu = device.gpu;
  const int group = call.group();
  with_type_and_size(call.keys, [&]<class T, int HeadSize>() {
    if constexpr (sizeof(T) > 2 || HeadSize > kMaxTiledHeadSize) {
      const int warps = call.tile_count * group * kQueryTileTokens / kWarpQueries;
      launch(gpu, attend_runs<T, HeadSize>,
             dim3(ceil_div(warps, kPrefillWarps), call.keys.heads, HeadSize / kSliceSize<HeadSize>),
             kPrefillWarps * kWarp, 0, call);
    } else {
      using Tile = KvTile<HeadSize>;
      const bool has_wgmma = gpu.has_wgmma && device.features.has(Feature::kWgmmaAttention);
      launch(gpu, has_wgmma ? attend_tiles<T, HeadSize, true> : attend_tiles<T, HeadSize, false>,
             ceil_div(call.prefill_rows * group, kBlockQueries) * call.keys.heads * HeadSize /
                 Tile::kSlice,
             kPrefillWarps * kWarp, kTileStages * Tile::kSquares * kSquareBytes, call, group);
    }
  });
}

}  // namespace tare::cuda
