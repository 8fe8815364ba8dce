// Plans for training: what to hold for the backward pass, and which rank does which work. Equal
// observations give equal plans, so each rank can run its own planner.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "tare/error.h"

namespace tare::train {

/// Costs are fitted as a + b * tokens + c * tokens * length, of which the last term is attention's.
struct BatchSize {
  std::int64_t tokens = 0;
  std::int64_t length = 0;  ///< Of one sequence.

  auto operator<=>(const BatchSize&) const = default;
};

enum class Holding : std::uint8_t { kKeep, kPack, kRecompute };

/// What one block of a model saved in one forward pass.
struct BlockUse {
  std::int64_t kept_bytes = 0;               ///< Its inputs included.
  std::optional<std::int64_t> packed_bytes;  ///< If it was packed.
  std::optional<std::int64_t> input_bytes;   ///< If it can be recomputed from them.
  double forward_seconds = 0;                ///< Zero if it was not timed.
  double pack_seconds = 0;
};

/// Chooses the quickest way for each block to hold its activations within a budget, after Mimose.
class TARE_API ActivationPlanner {
 public:
  ActivationPlanner(int blocks, std::int64_t budget);
  ~ActivationPlanner();

  void observe(BatchSize size, std::span<const BlockUse> blocks);

  /// Leaves room for recomputing one block at a time. It packs every block until it has seen that
  /// done, and if nothing is predicted to fit, it takes the fewest bytes.
  std::vector<Holding> plan(BatchSize size);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// The first layer of each stage of a pipeline, and then the number of layers.
using Split = std::vector<int>;

/// The split whose slowest stage is quickest. Every stage gets a layer.
TARE_API Split balanced_split(std::span<const double> layer_seconds, int stages);

/// Splits a pipeline anew as its batches change, after FlexPipe. A step costs the sum of the
/// stages' times, plus that of the slowest for each microbatch but one.
class TARE_API StagePlanner {
 public:
  /// `split` is where the layers are at first.
  explicit StagePlanner(Split split);
  ~StagePlanner();

  /// Each layer's time on one microbatch, forward and backward.
  void observe(BatchSize size, std::span<const double> layer_seconds);

  /// The split for a step. It changes once another would save more, over 16 steps like the latest,
  /// than moving its layers takes, which `move_seconds` gives for each.
  Split plan(std::span<const BatchSize> microbatches, std::span<const double> move_seconds);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// Gives the faster ranks of a data-parallel job more of a step's microbatches.
class TARE_API RankBalancer {
 public:
  explicit RankBalancer(int ranks);

  /// The work that each rank did in one step, in any unit, and how long it took without waiting.
  void observe(std::span<const double> work, std::span<const double> seconds);

  /// The rank of each microbatch, given its work. Every rank gets one, so that it is timed again.
  [[nodiscard]] std::vector<int> assign(std::span<const double> work) const;

 private:
  std::vector<double> work_;  // Sums in which older steps fade.
  std::vector<double> seconds_;
};

/// `placement` has the expert in each slot, and rank r has the slots from first_station(r) on.
/// Returns it after the swaps between ranks that bring the busiest within `tolerance` of the mean
/// load, or as near as swaps can. Each is the one that helps most, so that few experts move.
TARE_API std::vector<int> place_experts(std::span<const double> loads, std::vector<int> placement,
                                        int ranks, double tolerance);

}  // namespace tare::train
