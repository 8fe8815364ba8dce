// All that the engine's thread knows of a model.
#pragma once

#include <span>

#include "llm/runtime/step.h"

namespace tare {

/// The methods are those of Runner.
class Stepper {
 public:
  virtual ~Stepper() = default;

  virtual std::span<const SampledToken> step(std::span<const Segment> segments) = 0;
  /// Without LoopOptions::runs_ahead, each launch is collected before the next.
  virtual void launch(std::span<const Segment> segments) { launched_ = step(segments); }
  virtual std::span<const SampledToken> collect() { return launched_; }
  /// Without a cheaper copy of its weights, a model drafts with those that it has.
  virtual std::span<const SampledToken> draft(std::span<const Segment> segments) {
    return step(segments);
  }
  virtual void read_outputs(int first, std::span<float> into) = 0;
  /// An image's features, if the model takes images. It may throw, and then goes on as before.
  virtual std::vector<float> encode(const Image& /*image*/) { return {}; }

 private:
  std::span<const SampledToken> launched_;
};

}  // namespace tare
