// The plain operations. Those with a `lower` become kernels that fusion can join, and the others
// are kernels themselves. Unless a comment says otherwise, each works along the last axis.
#pragma once

#include <string>
#include <vector>

#include "compiler/ir.h"
#include "kernels/experts/experts.h"
#include "kernels/rows/rows.h"

namespace tare::op {

struct Input {
  static constexpr KernelTraits kTraits{.is_launched = false};
  int index = 0;  ///< Among the graph's inputs.

  static int column_group() { return 0; }
  static Steps steps(const PlanNode& /*node*/) { return {}; }
  static void launch(Launcher& /*at*/) {}
};

/// Its vector, as every row.
struct Constant {
  static constexpr KernelTraits kTraits{.is_launched = false};

  static int column_group() { return 1; }
  static Steps steps(const PlanNode& /*node*/) { return {}; }
  static void launch(Launcher& /*at*/) {}
};

/// A function of each element, or of those at the same place in two inputs. A first input of one
/// column serves every column.
struct Map {
  enum class Function : uint8_t { kCopy, kScale, kActivate, kAdd, kMultiply };

  Function function = Function::kCopy;
  float factor = 1;
  Activation activation = Activation::kNone;

  static int column_group() { return 1; }
  void lower(Lowering& plan) const;
};

struct Reduce {
  Reduction reduction = Reduction::kSum;

  static int column_group() { return 0; }
  static Steps steps(const PlanNode& /*node*/) { return {"reduce"}; }
  void launch(Launcher& at) const;
};

/// Its results are consecutive ranges of columns, from `first` on.
struct Slice {
  int first = 0;

  static int column_group() { return 0; }
  void lower(Lowering& plan) const;
};

/// x * matrix^T.
struct Linear {
  static int column_group() { return 0; }
  static void lower(Lowering& plan);
};

/// RMSNorm of each group of as many columns as its vector has weights.
struct Norm {
  int size = 0;
  float epsilon = 0;

  [[nodiscard]] int column_group() const { return size; }
  void lower(Lowering& plan) const;
};

/// Its vector has the weights, and then the bias.
struct LayerNorm {
  static constexpr KernelTraits kTraits{.rounds = true};
  float epsilon = 0;

  static int column_group() { return 0; }
  static Steps steps(const PlanNode& /*node*/) { return {"layer norm"}; }
  void launch(Launcher& at) const;
};

/// Inputs: x, and the cosines and then the sines for each row.
struct Rope {
  int head_size = 0;

  [[nodiscard]] int column_group() const { return head_size; }
  void lower(Lowering& plan) const;
};

/// Stores heads where Batch::target says. Its value stands for that cache.
struct CacheWrite {
  int layer = 0;
  kv::Part part = kv::Part::kKeys;
  int head_size = 0;

  [[nodiscard]] int column_group() const { return head_size; }
  void lower(Lowering& plan) const;
};

/// Input: a score for each expert. Its value is Routing::topk. Its vector has any merit biases
/// under a sigmoid, and otherwise any experts' scales.
struct TopK {
  RoutingRule rule;

  static int column_group() { return 0; }
  static Steps steps(const PlanNode& /*node*/) { return {"route"}; }
  void launch(Launcher& at) const;
};

/// Inputs: x, then the top k. Its value is [chosen, width], as x may be too. Its matrix has the
/// experts in its range, each padded to kExpertRowMultiple rows.
struct ExpertLinear {
  ExpertRange experts;
  int total = 0;                               ///< The experts here and elsewhere.
  std::vector<std::string> expert_names = {};  ///< Those of the matrices of all `total`.
  bool is_per_head = false;  ///< Whether every token has all of them, in order, one for each head.

  static int column_group() { return 0; }
  void lower(Lowering& plan) const;
};

/// Inputs: [chosen, width], then the top k. Its value is their weighted sum.
struct Combine {
  ExpertRange experts = {0, kMaxExperts};

  static int column_group() { return 0; }
  void lower(Lowering& plan) const;
};

}  // namespace tare::op
