// The operations that only language models have. They run on a TokenBatch.
#pragma once

#include "compiler/ops.h"
#include "kernels/delta/delta.h"

namespace tare::op {

/// The row of its matrix for each token's key.
struct Embed {
  enum class Key : uint8_t {
    kId,
    kPosition,
    kType,  ///< 1 in the second text of a pair, and otherwise 0. Only in a graph that pools.
  };

  Key key = Key::kId;
  /// As in RoBERTa: this token's id is its position too, and the others count on from there.
  int padding_token = -1;

  static int column_group() { return 0; }
  static Steps steps(const PlanNode& /*node*/) { return {"embed"}; }
  void launch(Launcher& at) const;
  static double share_read(const PlanNode& node, int rows) {
    return rows / static_cast<double>(node.matrix->shape[0]);
  }
};

/// The cosines and sines of each token's position times the frequencies in its vector.
struct RopeTable {
  RopeScaling scaling = {};
  RopeSections sections = {};

  static int column_group() { return 0; }
  static Steps steps(const PlanNode& /*node*/) { return {"angles"}; }
  void launch(Launcher& at) const;
};

/// Inputs: the queries, then the CacheWrites of its layer's keys and values. Its vector has any
/// sinks.
struct Attention {
  static constexpr KernelTraits kTraits{.rounds = true};
  int layer = 0;
  float scale = 1;
  int window = 0;
  bool is_causal = true;
  float cap = 0;
  bool is_latent = false;     ///< As in Cache.
  bool shares_cache = false;  ///< Whether an earlier attention has read the same one.
  int image_span = 0;         ///< As in AttentionOptions.

  /// Its caches keep the heads whole, and all heads read a latent.
  [[nodiscard]] int column_group() const { return is_latent ? 0 : 1; }
  void lower(Lowering& plan) const;
  static Steps steps(const PlanNode& /*node*/) { return {"attention"}; }
  void launch(Launcher& at) const;
  [[nodiscard]] int64_t state_bytes(const Batch& batch) const;
};

/// As JoinHeadsCall. Its second input is optional.
struct JoinHeads {
  static constexpr KernelTraits kTraits{.rounds = true};
  int heads = 1;

  static int column_group() { return 0; }
  static Steps steps(const PlanNode& /*node*/) { return {"join heads"}; }
  void launch(Launcher& at) const;
};

/// Inputs: [chosen, width], then the top k. Its vector has a bias for each expert.
struct ExpertBias {
  static int column_group() { return 0; }
  static Steps steps(const PlanNode& /*node*/) { return {"bias"}; }
  static void launch(Launcher& at);
};

/// As ClampedGateCall.
struct ClampedGate {
  static constexpr KernelTraits kTraits{.rounds = true};
  float sharpness = 1;
  float limit = 0;

  static int column_group() { return 0; }
  static Steps steps(const PlanNode& /*node*/) { return {"clamp", "gate"}; }
  void launch(Launcher& at) const;
};

/// The gated delta rule, or Mamba-2. Its inputs are those of a DeltaCall, and its vector the
/// parameters.
struct Delta {
  static constexpr KernelTraits kTraits{.rounds = true};
  DeltaShape shape;
  Activation activation = Activation::kSilu;
  float epsilon = 0;
  int layer = 0;  ///< Among the recurrent ones.

  static int column_group() { return 0; }
  [[nodiscard]] Steps steps(const PlanNode& /*node*/) const {
    if (shape.is_mamba) return {"convolve", "state space", "gate"};
    return {"convolve", "delta rule", "norm", "gate"};
  }
  void launch(Launcher& at) const;
  [[nodiscard]] int64_t state_bytes(const Batch& batch) const;
};

/// Makes one row of each text's rows, in which the result of each mode follows the one before.
struct Pool {
  std::vector<Pooling> modes;
  bool takes_instruction = true;  ///< If not, it leaves out Segment::Parts::instruction.

  static int column_group() { return 0; }
  static Steps steps(const PlanNode& /*node*/) { return {"pool"}; }
  void launch(Launcher& at) const;
};

/// Gathers the rows whose results were asked for.
struct KeepOutputs {
  static int column_group() { return 0; }
  static Steps steps(const PlanNode& /*node*/) { return {"keep outputs"}; }
  static void launch(Launcher& at);
};

}  // namespace tare::op
