#include "kernels/experts/cuda/experts.h"
#include "kernels/rows/cuda/element.cuh"

namespace tare::cuda {
namespace {

constexpr int kThreads = 256;

/// A block takes a row, and a thread an expert, whose rank is the number that go before it.
__global__ void __launch_bounds__(kMaxExperts) choose_experts(RouteCall call) {
  __shared__ uint64_t priorities[kMaxExperts];
  __shared__ float merits[kMaxExperts];
  __shared__ float highest;
  admit_next_kernel();
  wait_for_inputs();
  const int row = static_cast<int>(blockIdx.x);
  const int experts = call.scores.width;
  const int chosen = call.topk.width / 2;
  const int expert = thread_id();
  const bool exists = expert < experts;
  const float score = exists ? call.scores.row(row)[expert] : 0;
  float merit = exists ? call.merit(score, expert) : 0;
  if (const int groups = call.rule.groups; groups > call.rule.chosen_groups) {
    merits[expert] = merit;
    __syncthreads();
    if (expert < groups)
      priorities[expert] = priority_of(call.merit_of_group(merits, expert), expert);
    __syncthreads();
    const uint64_t own = priorities[exists ? expert / (experts / groups) : 0];
    if (rank_among(priorities, groups, own) >= call.rule.chosen_groups) merit = -INFINITY;
    __syncthreads();
  }
  const uint64_t priority = exists ? priority_of(merit, expert) : 0;
  priorities[expert] = priority;
  __syncthreads();
  const int rank = rank_among(priorities, experts, priority);
  if (rank == 0) highest = score;
  __syncthreads();
  const float odds = rank < call.summed() ? call.odds(score, highest) : 0;
  const float total = call.total(reduce_block(odds, Sum()));
  if (rank >= chosen) return;
  const float scale = call.expert_scales != nullptr ? call.expert_scales[expert] : 1;
  call.topk.row(row)[rank] = static_cast<float>(expert);
  call.topk.row(row)[chosen + rank] = odds / total * scale;
}

struct Scanned {
  int before;
  int total;
};

/// The sum of the values of the block's earlier threads, and of all.
__device__ __forceinline__ Scanned scan_block(int value) {
  __shared__ int of_warps[kWarp];
  int through = value;
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int other = __shfl_sync(kAllLanes, through, (lane_id() - distance) & (kWarp - 1));
    if (lane_id() >= distance) through += other;
  }
  __syncthreads();
  if (lane_id() == kWarp - 1) of_warps[warp_id()] = through;
  __syncthreads();
  const int of_warp = lane_id() < block_warps() ? of_warps[lane_id()] : 0;
  return {through - value + reduce_lanes(lane_id() < warp_id() ? of_warp : 0, Sum()),
          reduce_lanes(of_warp, Sum())};
}

/// A counting sort. Every block counts all pairs, and places one for each of its threads,
/// in any order within an expert, which changes no product. The first block describes the work
/// tiles.
__global__ void __launch_bounds__(kMaxExperts)
    sort_pairs(Routing routing, Rows x, int work_tile_rows, Grouping grouping) {
  __shared__ int counts[kMaxExperts];
  __shared__ int next[kMaxExperts];
  admit_next_kernel();
  const int expert = thread_id();
  const int first = static_cast<int>(blockIdx.x) * block_threads();
  counts[expert] = next[expert] = 0;
  __syncthreads();
  wait_for_inputs();
#pragma unroll 4
  for (int pair = thread_id(); pair < routing.pairs(); pair += block_threads()) {
    const int chosen = routing.expert_of(pair);
    if (chosen >= 0) atomicAdd(pair < first ? &next[chosen] : &counts[chosen], 1);
  }
  __syncthreads();
  const int pairs = next[expert] + counts[expert];
  const int work_tiles = ceil_div(pairs, work_tile_rows);
  const Scanned pairs_before = scan_block(pairs);
  const Scanned work_tiles_before = scan_block(work_tiles);
  next[expert] += pairs_before.before;
  if (first == 0) {
    for (int i = 0; i < work_tiles; ++i) {
      grouping.work_tiles[work_tiles_before.before + i] = {expert, work_tiles_before.before,
                                                           pairs_before.before, pairs};
    }
    for (int i = work_tiles_before.total + thread_id(); i < grouping.most_work_tiles;
         i += block_threads()) {
      grouping.work_tiles[i] = {};
    }
  }
  __syncthreads();
  const int pair = first + thread_id();
  const int chosen = pair < routing.pairs() ? routing.expert_of(pair) : -1;
  if (chosen >= 0) grouping.pairs[atomicAdd(&next[chosen], 1)] = {routing.row_in(x, pair), pair};
}

__global__ void add_biases(ExpertBiasCall call) {
  admit_next_kernel();
  wait_for_inputs();
  const int pair = static_cast<int>(blockIdx.x);
  const int column = static_cast<int>(blockIdx.y) * kThreads + thread_id();
  if (column >= call.x.width) return;
  call.out.row(pair)[column] = call.x.row(pair)[column] + call.bias_of(pair)[column];
}

__global__ void combine_pairs(CombineCall call) {
  admit_next_kernel();
  wait_for_inputs();
  const Routing& routing = call.routing;
  const int row = static_cast<int>(blockIdx.x);
  const int column = static_cast<int>(blockIdx.y) * kThreads + thread_id();
  if (column >= call.out.width) return;
  float sum = 0;
#pragma unroll 8
  for (int choice = 0; choice < routing.chosen(); ++choice) {
    // Read in any case, so that no load waits for another.
    const float term =
        routing.weight_of(row, choice) * call.x.row(row * routing.chosen() + choice)[column];
    sum += routing.expert_of(row, choice) >= 0 ? term : 0;
  }
  sum *= call.scale;
  if (call.residual.data != nullptr) sum += call.residual.row(row)[column];
  store(call.out, row, column, sum);
}

}  // namespace

Grouping group_by_expert(dev::Cuda& device, const MatmulArguments& call, int work_tile_rows) {
  const Routing& routing = call.routing;
  const int pairs = routing.pairs();
  if (routing.topk.count == 1) return {pairs};
  const int most = std::min({pairs, routing.experts.count + pairs / work_tile_rows,
                             routing.experts.count * ceil_div(routing.topk.count, work_tile_rows)});
  // The pairs take less room than as many more shares.
  auto* work_tiles = device.floats.reserve<ExpertTiles>(device.gpu, most + pairs);
  const Grouping grouping{most, work_tiles, reinterpret_cast<RowPair*>(work_tiles + most)};
  const int threads =
      std::min(round_up(std::max(pairs, routing.experts.count), kWarp), kMaxExperts);
  launch(device.gpu, sort_pairs, ceil_div(pairs, threads), threads, 0, routing, call.x,
         work_tile_rows, grouping);
  return grouping;
}

void route(dev::Cuda& device, const RouteCall& call) {
  launch(device.gpu, choose_experts, call.scores.count, round_up(call.scores.width, kWarp), 0,
         call);
}

void add_expert_biases(dev::Cuda& device, const ExpertBiasCall& call) {
  launch(device.gpu, add_biases, dim3(call.x.count, ceil_div(call.x.width, kThreads)), kThreads, 0,
         call);
}

void combine_experts(dev::Cuda& device, const CombineCall& call) {
  launch(device.gpu, combine_pairs, dim3(call.out.count, ceil_div(call.out.width, kThreads)),
         kThreads, 0, call);
}

}  // namespace tare::cuda
