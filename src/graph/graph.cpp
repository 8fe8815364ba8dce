#include "tare/graph.h"

#include <utility>

#include "core/error.h"
#include "graph/node.h"

namespace tare {

using Combine = ElementwiseCall::Combine;

Tensor::Tensor(std::string name, DType dtype, std::vector<int64_t> shape,
               std::span<const std::byte> data)
    : Tensor(view_of(std::move(name), dtype, std::move(shape), data)) {
  data_ = data.data();
}

Tensor::Tensor(TensorSource source)
    : source_(std::make_shared<const TensorSource>(std::move(source))) {}

Graph::Graph() = default;
Graph::Graph(const Graph& other) = default;
Graph::Graph(Graph&& other) noexcept = default;
Graph::~Graph() = default;

Graph& Graph::operator=(Graph other) noexcept {
  nodes_ = std::move(other.nodes_);
  matrices_ = std::move(other.matrices_);
  inputs_ = other.inputs_;
  return *this;
}

const Node& Graph::at(Value x) const {
  if (x.node < 0 || x.node >= std::ssize(nodes_)) fail("a value is not one of this graph's");
  return nodes_[x.node];
}

int Graph::width(Value x) const { return at(x).width; }

Value Graph::append(Node node) {
  if (!node.inputs.empty()) {
    const bool outputs_only = at(node.inputs[0]).outputs_only;
    for (const Value input : node.inputs) {
      const Node& from = at(input);
      if (from.outputs_only != outputs_only && !std::holds_alternative<op::Constant>(from.op)) {
        fail("an operation joins values from before and after keep_outputs");
      }
    }
    node.outputs_only |= outputs_only;
  }
  nodes_.push_back(std::move(node));
  return {static_cast<int>(nodes_.size()) - 1};
}

Value Graph::input(int width) {
  if (width < 1 || width > kMaxMatrixSide) {
    fail("an input has a width of {}; expected 1 to {}", width, kMaxMatrixSide);
  }
  return append({op::Input{inputs_++}, {}, width});
}

Value Graph::linear(Value x, const Tensor& weights) {
  const TensorSource& source = *weights.source_;
  require_matrix(source);
  if (source.shape[1] != width(x)) {
    fail("{} has {} columns, but its input has {}", source.name, source.shape[1], width(x));
  }
  const Tensor& namesake = matrices_.try_emplace(source.name, weights).first->second;
  if (namesake.data_ != weights.data_ || namesake.source_->shape != source.shape ||
      namesake.source_->dtype != source.dtype) {
    fail("two different matrices have the name '{}'", source.name);
  }
  return append({op::Matmul{source}, {x}, static_cast<int>(source.shape[0])});
}

Value Graph::add_bias(Value x, const Tensor& bias) {
  const TensorSource& source = *bias.source_;
  if (source.elements() != width(x)) {
    fail("{} has {} elements, but its input has {}", source.name, source.elements(), width(x));
  }
  return add(x, append({op::Constant{read_floats(source)}, {}, width(x)}));
}

Value Graph::add(Value a, Value b) {
  if (width(a) != width(b)) fail("cannot add widths {} and {}", width(a), width(b));
  return append({op::Elementwise{.combine = Combine::kAdd}, {a, b}, width(a)});
}

Value Graph::multiply(Value a, Value b) {
  if (width(a) != width(b)) fail("cannot multiply widths {} and {}", width(a), width(b));
  return append({op::Elementwise{.combine = Combine::kMultiply}, {a, b}, width(a)});
}

Value Graph::scale(Value x, float factor) {
  return append({op::Elementwise{.scale = factor}, {x}, width(x)});
}

Value Graph::activate(Value x, Activation activation) {
  return append({op::Elementwise{.activation = activation}, {x}, width(x)});
}

Value Graph::rms_norm(Value x, const Tensor& weights, NormOptions options) {
  const TensorSource& source = *weights.source_;
  const int64_t size = source.elements();
  if (size == 0 || width(x) % size != 0) {
    fail("{} has {} elements, which do not divide its input's {}", source.name, size, width(x));
  }
  op::Groups norm{static_cast<int>(size), read_floats(source), options.epsilon};
  for (float& weight : norm.norm_weights) weight += options.weight_offset;
  return append({std::move(norm), {x}, width(x)});
}

}  // namespace tare
