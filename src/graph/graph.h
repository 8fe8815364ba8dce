// A graph of plain operations on rows of numbers, one row a token. It knows no device or format.
#pragma once

#include <variant>
#include <vector>

#include "core/tensor_source.h"
#include "kernels/calls.h"

namespace tare {

/// The result of one node.
struct Value {
  int node = -1;

  bool operator==(const Value&) const = default;
};

struct NormOptions {
  float epsilon = 1e-6F;
  float weight_offset = 0;  ///< Added to every weight.
};

struct AttentionOptions {
  int head_size = 0;
  float scale = 1;
  int window = 0;  ///< A token sees this many tokens, itself included. Zero sees all.
  DType cache_type = DType::kF32;
};

// What a node does. Graph's methods set one field of an operation; fusion sets the others.
namespace op {

struct Embed {
  TensorSource table;
};

/// One row, the same for every token.
struct Constant {
  std::vector<float> row;
};

/// Inputs: x, then the residual if there is one.
struct Matmul {
  TensorSource weights;
  std::vector<float> bias = {};
  Activation gate = Activation::kNone;
};

/// Inputs: a, then b if they are combined.
struct Elementwise {
  float scale = 1;
  Activation activation = Activation::kNone;
  ElementwiseCall::Combine combine = ElementwiseCall::Combine::kNone;
};

struct Rotations {
  std::vector<float> frequencies;
  float amplitude = 1;
};

/// Inputs: x, then the rotations if there are any. With a cache as its target, its value is that
/// cache.
struct Groups {
  int size = 0;
  std::vector<float> norm_weights = {};
  float epsilon = 0;
  GroupsCall::Target target = GroupsCall::Target::kRows;
};

/// Inputs: the queries, the cache of keys, the cache of values.
struct Attention {
  float scale = 1;
  int window = 0;
};

struct KeepOutputs {};

/// A view of some of its input's columns.
struct Columns {
  int first = 0;
};

}  // namespace op

struct Node {
  using Op = std::variant<op::Embed, op::Constant, op::Matmul, op::Elementwise, op::Rotations,
                          op::Groups, op::Attention, op::KeepOutputs, op::Columns>;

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
  return nullptr;
}

/// Whether a node's value is a KV cache rather than rows.
inline bool is_cache(const Node& node) {
  const auto* groups = std::get_if<op::Groups>(&node.op);
  return groups != nullptr && groups->target != GroupsCall::Target::kRows;
}

/// Each method adds one operation, and throws if the shapes do not fit. Weights are F32, F16 or
/// BF16. Vectors are read at once, and matrices only when the graph is loaded onto a device.
class Graph {
 public:
  /// The row of `table` [ids, width] for each token's id.
  Value embed(TensorSource table);
  /// x * weights^T, for weights [out, in].
  Value linear(Value x, TensorSource weights);
  Value add_bias(Value x, const TensorSource& bias);
  Value add(Value a, Value b);
  Value multiply(Value a, Value b);
  Value scale(Value x, float factor);
  Value activate(Value x, Activation activation);
  /// Normalises each group of as many elements as `weights` has: a whole row, or each head.
  Value rms_norm(Value x, const TensorSource& weights, NormOptions options);
  /// The turn of each token, by its position times each frequency. Layers share one such value.
  Value rotations(std::vector<float> frequencies, float amplitude = 1);
  /// Rotary position embedding of heads that have two elements for each frequency.
  Value rotate(Value x, Value rotations);
  /// Stores the keys and values in a cache of their own, and attends to all of it so far.
  Value attention(Value queries, Value keys, Value values, const AttentionOptions& options);
  /// Drops the rows of the tokens whose result nobody asked for.
  Value keep_outputs(Value x);

  /// In an order in which they can run. The last one is the graph's result.
  [[nodiscard]] const std::vector<Node>& nodes() const { return nodes_; }

 private:
  Value append(Node::Op op, std::vector<Value> inputs, int64_t width);
  Value combine(Value a, Value b, ElementwiseCall::Combine how);
  [[nodiscard]] int width(Value x) const { return nodes_.at(x.node).width; }

  std::vector<Node> nodes_;
};

}  // namespace tare
