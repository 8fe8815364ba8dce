#include "kernels/experts/cpu/experts.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

namespace tare::cpu {
namespace {

void route_row(const RouteCall& call, int row) {
  const float* scores = call.scores.row(row);
  const int experts = call.scores.width;
  const int chosen = call.topk.width / 2;
  std::array<uint64_t, kMaxExperts> priorities;
  std::array<int, kMaxExperts> order;
  std::array<float, kMaxExperts> merits;
  for (int i = 0; i < experts; ++i) merits[i] = call.merit(scores[i], i);
  if (const int groups = call.rule.groups; groups > call.rule.chosen_groups) {
    for (int i = 0; i < groups; ++i)
      priorities[i] = priority_of(call.merit_of_group(merits.data(), i), i);
    for (int i = 0; i < groups; ++i) {
      if (rank_among(priorities.data(), groups, priorities[i]) < call.rule.chosen_groups) continue;
      std::fill_n(&merits[i * experts / groups], experts / groups, -INFINITY);
    }
  }
  for (int i = 0; i < experts; ++i) priorities[i] = priority_of(merits[i], i);
  std::iota(order.begin(), order.begin() + experts, 0);
  std::partial_sort(order.begin(), order.begin() + chosen, order.begin() + experts,
                    [&](int a, int b) { return priorities[a] > priorities[b]; });

  const auto odds = [&](int expert) { return call.odds(scores[expert], scores[order[0]]); };
  float sum = 0;
  for (int i = 0; i < call.summed(); ++i) sum += odds(order[i]);
  float* topk = call.topk.row(row);
  for (int i = 0; i < chosen; ++i) {
    const float scale = call.expert_scales != nullptr ? call.expert_scales[order[i]] : 1;
    topk[i] = static_cast<float>(order[i]);
    topk[chosen + i] = odds(order[i]) / call.total(sum) * scale;
  }
}

/// The compiler's own vectors keep up with the cache here.
void mix_row(const CombineCall& call, int row) {
  const Routing& routing = call.routing;
  const int width = call.out.width;
  float* out = call.out.row(row);
  std::fill_n(out, width, 0);
  for (int choice = 0; choice < routing.chosen(); ++choice) {
    if (routing.expert_of(row, choice) < 0) continue;
    const float weight = routing.weight_of(row, choice);
    const float* x = call.x.row(row * routing.chosen() + choice);
    for (int i = 0; i < width; ++i) out[i] += weight * x[i];
  }
  const float scale = call.scale;
  for (int i = 0; i < width; ++i) out[i] *= scale;
  if (call.residual.data == nullptr) return;
  const float* residual = call.residual.row(row);
  for (int i = 0; i < width; ++i) out[i] += residual[i];
}

}  // namespace

WorkTiles::WorkTiles(const MatmulArguments& call, int most_rows) {
  const auto cut = [&](int expert, int first, int end) {
    for (; first < end; first += most_rows) {
      work_tiles_.push_back({expert, first, std::min(most_rows, end - first),
                             pairs_.empty() ? nullptr : pairs_.data()});
    }
  };
  const Routing& routing = call.routing;
  if (!routing.is_set()) {
    cut(0, 0, call.x.count);
    return;
  }
  // A counting sort, in which the pairs that are elsewhere come first.
  std::vector<int> starts(routing.experts.count + 2);
  for (int pair = 0; pair < routing.pairs(); ++pair) ++starts[routing.expert_of(pair) + 2];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  pairs_.resize(routing.pairs());
  for (int expert = 0; expert < routing.experts.count; ++expert) {
    cut(expert, starts[expert + 1], starts[expert + 2]);
  }
  for (int pair = 0; pair < routing.pairs(); ++pair) {
    pairs_[starts[routing.expert_of(pair) + 1]++] = pair;
  }
}

void route(dev::Cpu& device, const RouteCall& call) {
  device.pool.run(call.scores.count, [&](int row, int) { route_row(call, row); });
}

void add_expert_biases(dev::Cpu& device, const ExpertBiasCall& call) {
  device.pool.run(call.x.count, [&](int pair, int) {
    const float* x = call.x.row(pair);
    std::transform(x, x + call.x.width, call.bias_of(pair), call.out.row(pair), std::plus());
  });
}

void combine_experts(dev::Cpu& device, const CombineCall& call) {
  device.pool.run(call.out.count, [&](int row, int) { mix_row(call, row); });
}

}  // namespace tare::cpu
