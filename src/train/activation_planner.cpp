#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <map>

#include "core/error.h"
#include "tare/planners.h"
#include "train/size_fit.h"

namespace tare::train {
namespace {

/// One way to hold a block's activations.
struct Way {
  Holding holding;
  double bytes;
  double peak_bytes;  ///< While its own backward pass runs, when later blocks hold nothing.
  double seconds;
};

struct BlockCosts {
  SizeFit kept_bytes;
  SizeFit input_bytes;
  SizeFit forward_seconds;
  double packed_share = 1;
  bool can_recompute = false;

  [[nodiscard]] std::vector<Way> ways(BatchSize size, double seconds_per_byte) const {
    const double kept = kept_bytes.at(size);
    const double packed = kept * packed_share;
    std::vector<Way> all = {{Holding::kKeep, kept, kept, 0},
                            {Holding::kPack, packed, packed, kept * seconds_per_byte}};
    if (can_recompute) {
      all.push_back({Holding::kRecompute, input_bytes.at(size), kept, forward_seconds.at(size)});
    }
    return all;
  }
};

/// A knapsack with one choice for each block, in which bytes are rounded up to parts of the budget.
std::vector<Holding> quickest_ways(const std::vector<std::vector<Way>>& blocks, int64_t budget) {
  constexpr int kParts = 8192;
  constexpr double kNever = std::numeric_limits<double>::infinity();
  const auto parts = [&](double bytes) {
    return static_cast<int>(
        std::min(std::ceil(bytes / static_cast<double>(budget) * kParts), kParts + 1.0));
  };
  // By the parts that the blocks so far hold: their least time, and the last one's way to it.
  std::vector<double> seconds(kParts + 1, kNever);
  seconds[0] = 0;
  std::vector<std::vector<uint8_t>> taken(blocks.size(), std::vector<uint8_t>(kParts + 1));
  for (size_t block = 0; block < blocks.size(); ++block) {
    std::vector<double> next(kParts + 1, kNever);
    for (uint8_t index = 0; const Way& way : blocks[block]) {
      const int held = parts(way.bytes);
      const int most_before = kParts - std::max(held, parts(way.peak_bytes));
      for (int before = 0; before <= most_before; ++before) {
        if (seconds[before] + way.seconds >= next[before + held]) continue;
        next[before + held] = seconds[before] + way.seconds;
        taken[block][before + held] = index;
      }
      ++index;
    }
    seconds = std::move(next);
  }

  const auto best = std::ranges::min_element(seconds);
  auto held = best - seconds.begin();
  std::vector<Holding> plan(blocks.size());
  for (size_t block = blocks.size(); block-- > 0;) {
    if (*best == kNever) {
      plan[block] = std::ranges::min(blocks[block], {}, &Way::bytes).holding;
      continue;
    }
    const Way& way = blocks[block][taken[block][held]];
    plan[block] = way.holding;
    held -= parts(way.bytes);
  }
  return plan;
}

}  // namespace

struct ActivationPlanner::State {
  std::vector<BlockCosts> blocks;
  int64_t budget = 0;
  double packed_bytes = 0;  // Of all that was timed, and the seconds that packing it took.
  double pack_seconds = 0;
  uint64_t steps = 0;
  std::map<BatchSize, std::vector<Holding>> plans;
};

ActivationPlanner::ActivationPlanner(int blocks, int64_t budget) {
  constexpr int kMostBlocks = 4096;
  if (blocks < 1 || blocks > kMostBlocks) {
    fail("expected 1 to {} blocks, not {}", kMostBlocks, blocks);
  }
  if (budget < 1) fail("the budget must be positive, not {} bytes", budget);
  state_ = std::make_unique<State>(State{std::vector<BlockCosts>(blocks), budget});
}

ActivationPlanner::~ActivationPlanner() = default;

void ActivationPlanner::observe(BatchSize size, std::span<const BlockUse> blocks) {
  State& state = *state_;
  if (blocks.size() != state.blocks.size()) {
    fail("the planner has {} blocks, not {}", state.blocks.size(), blocks.size());
  }
  // Times settle slowly, so plans are made anew ever more rarely, or when bytes were mispredicted.
  bool is_stale = std::has_single_bit(++state.steps);
  for (size_t i = 0; i < blocks.size(); ++i) {
    const BlockUse& use = blocks[i];
    BlockCosts& costs = state.blocks[i];
    const auto kept = static_cast<double>(use.kept_bytes);
    is_stale |= std::abs(costs.kept_bytes.at(size) - kept) > 0.01 * kept;
    costs.kept_bytes.add(size, kept);
    costs.input_bytes.add(size, static_cast<double>(use.input_bytes.value_or(0)));
    costs.forward_seconds.add(size, use.forward_seconds);
    costs.can_recompute = use.input_bytes.has_value();
    if (!use.packed_bytes || kept == 0) continue;
    costs.packed_share = static_cast<double>(*use.packed_bytes) / kept;
    state.packed_bytes += use.pack_seconds > 0 ? kept : 0;
    state.pack_seconds += use.pack_seconds;
  }
  if (is_stale) state.plans.clear();
}

std::vector<Holding> ActivationPlanner::plan(BatchSize size) {
  State& state = *state_;
  if (state.steps == 0) return std::vector(state.blocks.size(), Holding::kPack);
  std::vector<Holding>& plan = state.plans[size];
  if (plan.empty()) {
    // Unpacking takes about as long as packing.
    const double seconds_per_byte = 2 * state.pack_seconds / std::max(state.packed_bytes, 1.0);
    std::vector<std::vector<Way>> ways;
    ways.reserve(state.blocks.size());
    for (const BlockCosts& block : state.blocks) {
      ways.push_back(block.ways(size, std::max(seconds_per_byte, 1e-15)));
    }
    plan = quickest_ways(ways, state.budget);
  }
  return plan;
}

}  // namespace tare::train
