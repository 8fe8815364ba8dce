#include "graph/graph.h"

#include "core/error.h"

namespace tare {

using Combine = ElementwiseCall::Combine;

Value Graph::append(Node::Op op, std::vector<Value> inputs, int64_t width) {
  Node node{std::move(op), std::move(inputs), static_cast<int>(width)};
  if (!node.inputs.empty()) node.outputs_only = nodes_.at(node.inputs[0].node).outputs_only;
  for (const Value input : node.inputs) {
    const Node& from = nodes_.at(input.node);
    if (from.outputs_only != node.outputs_only && !std::holds_alternative<op::Constant>(from.op)) {
      fail("an operation joins values from before and after keep_outputs");
    }
  }
  nodes_.push_back(std::move(node));
  return {static_cast<int>(nodes_.size()) - 1};
}

Value Graph::embed(TensorSource table) {
  require_matrix(table);
  const int64_t columns = table.shape[1];
  return append(op::Embed{std::move(table)}, {}, columns);
}

Value Graph::linear(Value x, TensorSource weights) {
  require_matrix(weights);
  if (weights.shape[1] != width(x)) {
    fail("{} has {} columns, but its input has {}", weights.name, weights.shape[1], width(x));
  }
  const int64_t rows = weights.shape[0];
  return append(op::Matmul{std::move(weights)}, {x}, rows);
}

Value Graph::add_bias(Value x, const TensorSource& bias) {
  if (bias.elements() != width(x)) {
    fail("{} has {} elements, but its input has {}", bias.name, bias.elements(), width(x));
  }
  return add(x, append(op::Constant{read_floats(bias)}, {}, width(x)));
}

Value Graph::combine(Value a, Value b, Combine how) {
  if (width(a) != width(b)) fail("cannot combine widths {} and {}", width(a), width(b));
  return append(op::Elementwise{.combine = how}, {a, b}, width(a));
}

Value Graph::add(Value a, Value b) { return combine(a, b, Combine::kAdd); }

Value Graph::multiply(Value a, Value b) { return combine(a, b, Combine::kMultiply); }

Value Graph::scale(Value x, float factor) {
  return append(op::Elementwise{.scale = factor}, {x}, width(x));
}

Value Graph::activate(Value x, Activation activation) {
  return append(op::Elementwise{.activation = activation}, {x}, width(x));
}

Value Graph::rms_norm(Value x, const TensorSource& weights, NormOptions options) {
  const int64_t size = weights.elements();
  if (size == 0 || width(x) % size != 0) {
    fail("{} has {} elements, which do not divide its input's {}", weights.name, size, width(x));
  }
  op::Groups norm{static_cast<int>(size), read_floats(weights), options.epsilon};
  for (float& weight : norm.norm_weights) weight += options.weight_offset;
  return append(std::move(norm), {x}, width(x));
}

Value Graph::rotations(std::vector<float> frequencies, float amplitude) {
  const int64_t size = 2 * std::ssize(frequencies);
  if (size == 0 || size > kMaxHeadSize) {
    fail("cannot rotate heads of {}; expected 2 to {}", size, kMaxHeadSize);
  }
  return append(op::Rotations{std::move(frequencies), amplitude}, {}, size);
}

Value Graph::rotate(Value x, Value rotations) {
  if (width(x) % width(rotations) != 0) {
    fail("cannot rotate a width of {} in heads of {}", width(x), width(rotations));
  }
  return append(op::Groups{width(rotations)}, {x, rotations}, width(x));
}

Value Graph::attention(Value queries, Value keys, Value values, const AttentionOptions& options) {
  const int size = options.head_size;
  if (size < 1 || size > kMaxHeadSize) {
    fail("attention has heads of {}; expected 1 to {}", size, kMaxHeadSize);
  }
  if (width(keys) % size != 0 || width(values) != width(keys) ||
      width(queries) % width(keys) != 0) {
    fail("attention cannot group queries of width {}, keys of {} and values of {} in heads of {}",
         width(queries), width(keys), width(values), size);
  }
  if (!(options.scale > 0) || options.window < 0 || !is_computable(options.cache_type)) {
    fail("attention needs a positive scale, a window from 0 up, and a BF16, F16 or F32 cache");
  }
  if (nodes_[queries.node].outputs_only) fail("attention needs every token, not only the outputs");
  const auto store = [&](Value x, GroupsCall::Target target) {
    const Value cache = append(op::Groups{.size = size, .target = target}, {x}, width(x));
    nodes_.back().dtype = options.cache_type;
    return cache;
  };
  return append(
      op::Attention{options.scale, options.window},
      {queries, store(keys, GroupsCall::Target::kKeys), store(values, GroupsCall::Target::kValues)},
      width(queries));
}

Value Graph::keep_outputs(Value x) {
  if (nodes_.at(x.node).outputs_only) return x;
  const Value kept = append(op::KeepOutputs{}, {x}, width(x));
  nodes_.back().outputs_only = true;
  return kept;
}

}  // namespace tare
