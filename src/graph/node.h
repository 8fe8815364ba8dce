// The nodes of a graph, which work on rows of numbers. They know no device or format.
#pragma once

#include <functional>
#include <string_view>
#include <variant>
#include <vector>

#include "core/tensor_source.h"
#include "kernels/calls.h"
#include "kernels/delta_call.h"
#include "tare/graph.h"

namespace tare {

class Backend;

// What a node does. Graph's methods set one field of an operation; fusion sets the others.
namespace op {

struct Input {
  int index = 0;  ///< Among the graph's inputs.
};

struct Embed {
  TensorSource table;
};

/// One row, the same for every token.
struct Constant {
  std::vector<float> row;
};

/// Inputs: a, then b if they are combined.
struct Elementwise {
  float scale = 1;
  Activation activation = Activation::kNone;
  ElementwiseCall::Combine combine = ElementwiseCall::Combine::kNone;

  bool operator==(const Elementwise&) const = default;
};

/// Inputs: x, then what `then` adds, if it does.
struct Matmul {
  TensorSource weights;
  std::vector<float> bias = {};
  Activation gate = Activation::kNone;
  Elementwise then = {};  ///< It never multiplies.

  /// Whether its epilogue stops at the bias.
  [[nodiscard]] bool is_linear() const {
    return gate == Activation::kNone && then == Elementwise{};
  }
};

/// Input: the scores. Its value is Routing::choices.
struct Route {
  bool normalises = true;
  std::vector<float> expert_scales = {};
};

/// Inputs: x, then the choices. Its value has a row for each choice of each token, as x may too.
struct ExpertMatmul {
  TensorSource weights = {};  ///< The experts in its range, each padded to kExpertRowMultiple rows.
  ExpertRange experts;
  int total = 0;  ///< The experts here and elsewhere.
  int chosen = 0;
  std::vector<std::string> expert_names = {};  ///< Those of the matrices of all `total`.
  Activation gate = Activation::kNone;
};

/// Inputs: a row for each choice, the choices, then what `then` adds, if it does.
struct Mix {
  ExpertRange experts = {0, kMaxExperts};
  Elementwise then = {};  ///< It neither activates nor multiplies.
};

struct Rotations {
  std::vector<float> frequencies;
  float amplitude = 1;
  /// If not zero, the second half of `frequencies` is for sequences longer than this.
  int short_context = 0;
};

/// Inputs: x, then the rotations or the residual, if there are any. With a cache as its target, its
/// value is that cache.
struct Groups {
  int size = 0;
  std::vector<float> norm_weights = {};
  float epsilon = 0;
  GroupsCall::Target target = GroupsCall::Target::kRows;
  bool adds_residual = false;
  float scale = 1;  ///< Of that sum.
  /// Whether the matmul that makes x does it, as in MatmulCall::heads. Then x is never stored.
  bool in_epilogue = false;
};

/// Inputs: the queries, the cache of keys, the cache of values.
struct Attention {
  float scale = 1;
  int window = 0;
  bool shares_cache = false;  ///< Whether an earlier attention has read the same one.
};

/// The gated delta rule. Its inputs and parameters are those of a DeltaCall, in that order.
struct Delta {
  DeltaShape shape;
  std::vector<float> parameters;
  Activation activation = Activation::kSilu;
  float epsilon = 0;
};

struct KeepOutputs {};

/// A view of some of its input's columns.
struct Columns {
  int first = 0;
};

/// Work that a function does, such as a collective. It is never fused or recorded.
struct Opaque {
  std::string_view name;
  std::function<void(Backend& backend, const Rows& x, const Rows& out)> run = {};
};

}  // namespace op

struct Node {
  using Op = std::variant<op::Input, op::Embed, op::Constant, op::Matmul, op::Elementwise,
                          op::Rotations, op::Groups, op::Attention, op::KeepOutputs, op::Columns,
                          op::Opaque, op::Route, op::ExpertMatmul, op::Mix, op::Delta>;

  Op op;
  std::vector<Value> inputs;
  int width = 0;
  DType dtype = DType::kF32;  ///< The result is rounded to this.
  bool outputs_only = false;  ///< Whether it has rows only for the tokens that keep_outputs kept.
};

/// The matrix that a node reads, or null.
inline const TensorSource* matrix_of(const Node& node) {
  if (const auto* embed = std::get_if<op::Embed>(&node.op)) return &embed->table;
  if (const auto* matmul = std::get_if<op::Matmul>(&node.op)) return &matmul->weights;
  if (const auto* experts = std::get_if<op::ExpertMatmul>(&node.op)) return &experts->weights;
  return nullptr;
}

/// Whether a node multiplies its first input by its matrix.
inline bool is_product(const Node& node) {
  return std::holds_alternative<op::Matmul>(node.op) ||
         std::holds_alternative<op::ExpertMatmul>(node.op);
}

/// Whether a node's value is a KV cache rather than rows.
inline bool is_cache(const Node& node) {
  const auto* groups = std::get_if<op::Groups>(&node.op);
  return groups != nullptr && groups->target != GroupsCall::Target::kRows;
}

inline bool is_view(const Node& node) { return std::holds_alternative<op::Columns>(node.op); }

/// The node whose result a value is, or is a view of.
inline int owner_of(const std::vector<Node>& nodes, Value value) {
  return is_view(nodes[value.node]) ? owner_of(nodes, nodes[value.node].inputs[0]) : value.node;
}

}  // namespace tare
