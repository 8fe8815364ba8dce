#include "kernels/cuda/element.cuh"
#include "kernels/cuda/experts.h"

namespace tare::cuda {
namespace {

constexpr int kThreads = 256;

/// A block takes a row, and a thread an expert, whose rank is the number that go before it.
__global__ void __launch_bounds__(kMaxExperts) choose_experts(RouteCall call) {
  __shared__ uint64_t priorities[kMaxExperts];
  __shared__ float highest;
  admit_next_kernel();
  wait_for_inputs();
  const int row = static_cast<int>(blockIdx.x);
  const int experts = call.scores.width;
  const int chosen = call.choices.width / 2;
  const int expert = thread_id();
  const bool exists = expert < experts;
  const float score = exists ? call.scores.row(row)[expert] : 0;
  const uint64_t priority = exists ? priority_of(score, expert) : 0;
  priorities[expert] = priority;
  __syncthreads();
  int rank = 0;
#pragma unroll 8
  for (int i = 0; i < experts; ++i) rank += priorities[i] > priority ? 1 : 0;
  if (rank == 0) highest = score;
  __syncthreads();
  const float odds = rank < (call.normalises ? chosen : experts) ? expf(score - highest) : 0;
  const float total = reduce_block(odds, Sum());
  if (rank >= chosen) return;
  const float scale = call.expert_scales != nullptr ? call.expert_scales[expert] : 1;
  call.choices.row(row)[rank] = static_cast<float>(expert);
  call.choices.row(row)[chosen + rank] = odds / total * scale;
}

/// A counting sort in one block. An expert's pairs land in any order, which changes no product.
__global__ void sort_pairs(Routing routing, Rows x, int share_rows, Grouping grouping) {
  __shared__ int counts[kMaxExperts];
  __shared__ int next[kMaxExperts];
  admit_next_kernel();
  wait_for_inputs();
  const auto for_each_below = [](int end, const auto& use) {
    for (int i = thread_id(); i < end; i += block_threads()) use(i);
    __syncthreads();
  };
  for_each_below(routing.experts.count, [&](int expert) { counts[expert] = 0; });
  for_each_below(grouping.most_shares, [&](int share) { grouping.shares[share] = {}; });
  for_each_below(routing.pairs(), [&](int pair) {
    const int expert = routing.expert_of(pair);
    if (expert >= 0) atomicAdd(&counts[expert], 1);
  });
  for_each_below(routing.experts.count, [&](int expert) {
    ExpertShares own{expert, 0, 0, counts[expert]};
    if (own.pairs == 0) return;
    for (int before = 0; before < expert; ++before) {
      own.first_share += ceil_div(counts[before], share_rows);
      own.first_pair += counts[before];
    }
    next[expert] = own.first_pair;
    for (int i = 0; i < ceil_div(own.pairs, share_rows); ++i) {
      grouping.shares[own.first_share + i] = own;
    }
  });
  for_each_below(routing.pairs(), [&](int pair) {
    const int expert = routing.expert_of(pair);
    if (expert >= 0) grouping.pairs[atomicAdd(&next[expert], 1)] = {routing.row_in(x, pair), pair};
  });
}

__global__ void mix_pairs(MixCall call) {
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

Grouping group_by_expert(Context& context, const MatmulCall& call, int share_rows) {
  const Routing& routing = call.routing;
  const int pairs = routing.pairs();
  if (routing.choices.count == 1) return {pairs};
  const int most = std::min({pairs, routing.experts.count + pairs / share_rows,
                             routing.experts.count * ceil_div(routing.choices.count, share_rows)});
  // The pairs take less room than as many more shares.
  auto* shares = context.floats.reserve<ExpertShares>(context.gpu, most + pairs);
  const Grouping grouping{most, shares, reinterpret_cast<RowPair*>(shares + most)};
  launch(context.gpu, sort_pairs, 1, kThreads, 0, routing, call.x, share_rows, grouping);
  return grouping;
}

void route(Gpu& gpu, const RouteCall& call) {
  launch(gpu, choose_experts, call.scores.count, round_up(call.scores.width, kWarp), 0, call);
}

void mix(Gpu& gpu, const MixCall& call) {
  launch(gpu, mix_pairs, dim3(call.out.count, ceil_div(call.out.width, kThreads)), kThreads, 0,
         call);
}

}  // namespace tare::cuda
