// The operations of vision towers, and the one by which a decoder takes their results.
#pragma once

#include "compiler/ops.h"

namespace tare::op {

/// Its input, except that the rows of images' tokens have one part of their features: the first in
/// their place, or a later one added to them. It runs on a TokenBatch.
struct ImageFeatures {
  int part = 0;

  static int column_group() { return 0; }
  static Steps steps(const PlanNode& /*node*/) { return {"image features"}; }
  void launch(Launcher& at) const;
};

/// Makes one row of each `count` rows: their sum, or they side by side. The results of several
/// inputs lie side by side too.
struct MergeRows {
  int count = 1;
  bool sums = false;
  float scale = 1;

  static int column_group() { return 0; }
  static Steps steps(const PlanNode& /*node*/) { return {"merge rows"}; }
  void launch(Launcher& at) const;
};

struct Clamp {
  static constexpr KernelTraits kTraits{.rounds = true};
  float lowest = 0;
  float highest = 0;

  static int column_group() { return 1; }
  static Steps steps(const PlanNode& /*node*/) { return {"clamp"}; }
  void launch(Launcher& at) const;
};

}  // namespace tare::op
