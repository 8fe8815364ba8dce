// Decides how many tokens of less urgent requests may join a step of urgent ones, in the spirit of
// SMQoS. It measures steps with and without them, so it needs no model of the device.
#pragma once

#include <span>

#include "llm/scheduler/scheduler.h"

namespace tare {

class Pacer {
 public:
  /// For the next step. It is zero whenever the urgent requests' own pace is due to be measured.
  [[nodiscard]] int allowance() const;

  void begin(std::span<const Chunk> urgent, std::span<const Chunk> background);
  void observe(double seconds);

 private:
  // Of the running step.
  int urgent_rows_ = 0;  ///< Zero unless they all decode.
  int background_rows_ = 0;

  double alone_seconds_ = 0;  ///< Of a step of `alone_rows_` without background.
  int alone_rows_ = 0;
  int steps_since_alone_ = 0;
  double share_ = 1;   ///< The background's tokens in a step, on average.
  double credit_ = 0;  ///< What has added up of a share below one.
};

}  // namespace tare
