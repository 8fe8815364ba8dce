#include <algorithm>
#include <limits>
#include <numeric>

#include "core/error.h"
#include "tare/planners.h"
#include "train/size_fit.h"

namespace tare::train {
namespace {

constexpr int kMostLayers = 4096;

void require_layers(int64_t layers, int64_t stages) {
  if (stages < 1 || layers < stages || layers > kMostLayers) {
    fail("cannot split {} layers into {} stages: each needs one, and the most are {}", layers,
         stages, kMostLayers);
  }
}

double slowest_stage(std::span<const double> seconds, const Split& split) {
  double slowest = 0;
  for (size_t stage = 0; stage + 1 < split.size(); ++stage) {
    slowest = std::max(slowest, std::accumulate(seconds.begin() + split[stage],
                                                seconds.begin() + split[stage + 1], 0.0));
  }
  return slowest;
}

int stage_of(int layer, const Split& split) {
  return static_cast<int>(std::ranges::upper_bound(split, layer) - split.begin()) - 1;
}

}  // namespace

Split balanced_split(std::span<const double> layer_seconds, int stages) {
  require_layers(std::ssize(layer_seconds), stages);
  const int layers = static_cast<int>(layer_seconds.size());
  std::vector<double> before(layers + 1);
  std::partial_sum(layer_seconds.begin(), layer_seconds.end(), before.begin() + 1);
  // For the stages so far, by the layer that follows them: the slowest, and where the last begins.
  std::vector<double> slowest = before;
  std::vector<std::vector<int>> begins(stages, std::vector<int>(layers + 1));
  for (int stage = 1; stage < stages; ++stage) {
    std::vector<double> next(layers + 1);
    // As the end moves on, the best beginning never moves back.
    for (int end = stage + 1, begin = stage; end <= layers; ++end) {
      const auto cost = [&](int at) { return std::max(slowest[at], before[end] - before[at]); };
      while (begin + 1 < end && cost(begin + 1) <= cost(begin)) ++begin;
      next[end] = cost(begin);
      begins[stage][end] = begin;
    }
    slowest = std::move(next);
  }
  Split split(stages + 1, layers);
  for (int stage = stages; stage-- > 0;) split[stage] = begins[stage][split[stage + 1]];
  return split;
}

struct StagePlanner::State {
  Split split;
  std::vector<SizeFit> fits;
  std::vector<double> recent;  // Each layer's seconds beyond a step's first microbatch, fading.
};

StagePlanner::StagePlanner(Split split) {
  if (split.size() < 2 || split[0] != 0 ||
      std::ranges::adjacent_find(split, std::greater_equal()) != split.end()) {
    fail("a split must rise from 0 to the number of layers");
  }
  const int layers = split.back();
  require_layers(layers, std::ssize(split) - 1);
  state_ = std::make_unique<State>(
      State{std::move(split), std::vector<SizeFit>(layers), std::vector<double>(layers)});
}

StagePlanner::~StagePlanner() = default;

void StagePlanner::observe(BatchSize size, std::span<const double> layer_seconds) {
  std::vector<SizeFit>& fits = state_->fits;
  if (layer_seconds.size() != fits.size()) {
    fail("the planner has {} layers, not {}", fits.size(), layer_seconds.size());
  }
  for (size_t layer = 0; layer < fits.size(); ++layer) fits[layer].add(size, layer_seconds[layer]);
}

Split StagePlanner::plan(std::span<const BatchSize> microbatches,
                         std::span<const double> move_seconds) {
  constexpr double kFading = 0.75;
  constexpr double kStepsAhead = 16;  // A move must repay itself within so many.
  constexpr double kNoise = 0.04;
  auto& [split, fits, recent] = *state_;
  if (move_seconds.size() != fits.size()) {
    fail("the planner has {} layers, not {}", fits.size(), move_seconds.size());
  }
  const auto count = static_cast<double>(microbatches.size());
  for (size_t layer = 0; layer < fits.size(); ++layer) {
    recent[layer] *= kFading;
    for (const BatchSize size : microbatches) {
      recent[layer] += (1 - kFading) * fits[layer].at(size) * (count - 1) / count;
    }
  }
  Split best = balanced_split(recent, static_cast<int>(split.size()) - 1);
  double moving = 0;
  for (int layer = 0; layer < split.back(); ++layer) {
    if (stage_of(layer, split) != stage_of(layer, best)) moving += move_seconds[layer];
  }
  const double now = slowest_stage(recent, split);
  const double saving = now - slowest_stage(recent, best);
  if (saving > kNoise * now && kStepsAhead * saving > moving) split = std::move(best);
  return split;
}

}  // namespace tare::train
