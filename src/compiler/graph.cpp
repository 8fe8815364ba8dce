#include "tare/graph.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "compiler/ops.h"
#include "core/error.h"

namespace tare {

/// A program holds buffers for at least dev::kLeastRows times as many rows.
constexpr int kMaxInnerRows = 4096;

using Function = op::Map::Function;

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

const Type& Graph::type(Value x) const {
  if (x.node < 0 || x.node >= std::ssize(nodes_) || x.result < 0 ||
      x.result >= std::ssize(nodes_[x.node].results)) {
    fail("a value is not one of this graph's");
  }
  return nodes_[x.node].results[x.result];
}

const std::vector<int>& Graph::shape(Value x) const { return type(x).shape; }

Value Graph::append(Node node) {
  for (const Value input : node.inputs) {
    if (type(input).outputs_only != type(node.inputs[0]).outputs_only) {
      fail("an operation joins values from before and after keep_outputs");
    }
    for (Type& result : node.results) result.outputs_only |= type(input).outputs_only;
  }
  nodes_.push_back(std::move(node));
  return {static_cast<int>(nodes_.size()) - 1};
}

Value Graph::input(int width) { return input(std::vector{width}); }

Value Graph::input(std::vector<int> shape) {
  int64_t values = shape.empty() ? 0 : 1;
  for (const int side : shape) values = std::clamp<int64_t>(values * side, 0, kMaxMatrixSide + 1);
  if (values < 1 || values > kMaxMatrixSide) {
    fail("an input has the shape {}; expected 1 to {} values in a row", shape, kMaxMatrixSide);
  }
  if (values / shape.back() > kMaxInnerRows) {
    fail("an input has the shape {}; the axes before its last may have at most {} places", shape,
         kMaxInnerRows);
  }
  return append({op::Input{inputs_++}, {}, {{std::move(shape)}}});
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
  return append(
      {op::Linear{}, {x}, {type(x).with_width(static_cast<int>(source.shape[0]))}, source});
}

Value Graph::add_bias(Value x, const Tensor& bias) {
  const TensorSource& source = *bias.source_;
  if (source.elements() != width(x)) {
    fail("{} has {} elements, but its input has {}", source.name, source.elements(), width(x));
  }
  return add(x, append({op::Constant{}, {}, {type(x)}, {}, read_floats(source)}));
}

Value Graph::add(Value a, Value b) {
  if (shape(a) != shape(b)) fail("cannot add the shapes {} and {}", shape(a), shape(b));
  return append({op::Map{Function::kAdd}, {a, b}, {type(a)}});
}

Value Graph::multiply(Value a, Value b) {
  if (shape(a) != shape(b)) fail("cannot multiply the shapes {} and {}", shape(a), shape(b));
  return append({op::Map{Function::kMultiply}, {a, b}, {type(a)}});
}

Value Graph::scale(Value x, float factor) {
  return append({op::Map{Function::kScale, factor}, {x}, {type(x)}});
}

Value Graph::activate(Value x, Activation activation) {
  return append({op::Map{Function::kActivate, 1, activation}, {x}, {type(x)}});
}

Value Graph::reduce(Value x, Reduction reduction) {
  return append({op::Reduce{reduction}, {x}, {type(x).with_width(1)}});
}

Value Graph::broadcast(Value x, int width) {
  if (this->width(x) != 1 || width < 1 || width > kMaxMatrixSide) {
    fail("cannot broadcast a width of {} to {}", this->width(x), width);
  }
  return append({op::Map{}, {x}, {type(x).with_width(width)}});
}

Value Graph::slice(Value x, int first, int width) {
  if (first < 0 || width < 1 || first > this->width(x) - width) {
    fail("a width of {} has no {} columns from {} on", this->width(x), width, first);
  }
  return append({op::Slice{first}, {x}, {type(x).with_width(width)}});
}

std::vector<Value> Graph::split(Value x, const std::vector<int>& widths) {
  if (std::accumulate(widths.begin(), widths.end(), int64_t{0}) != width(x) ||
      std::ranges::min(widths) < 1) {
    fail("cannot split a width of {} into {}", width(x), widths);
  }
  Node node{op::Slice{}, {x}, {}};
  std::vector<Value> parts;
  for (const int part : widths) {
    node.results.push_back(type(x).with_width(part));
    parts.push_back({static_cast<int>(nodes_.size()), static_cast<int>(parts.size())});
  }
  append(std::move(node));
  return parts;
}

Value Graph::layer_norm(Value x, const Tensor& weights, const Tensor& bias, float epsilon) {
  std::vector<float> both;
  for (const TensorSource* source : {weights.source_.get(), bias.source_.get()}) {
    if (source->elements() != width(x)) {
      fail("{} has {} elements, but its input has {}", source->name, source->elements(), width(x));
    }
    std::ranges::copy(read_floats(*source), std::back_inserter(both));
  }
  return append({op::LayerNorm{epsilon}, {x}, {type(x)}, {}, std::move(both)});
}

Value Graph::rms_norm(Value x, const Tensor& weights, NormOptions options) {
  const TensorSource& source = *weights.source_;
  const int64_t size = source.elements();
  if (size == 0 || width(x) % size != 0) {
    fail("{} has {} elements, which do not divide its input's {}", source.name, size, width(x));
  }
  std::vector<float> shifted = read_floats(source);
  for (float& weight : shifted) weight += options.weight_offset;
  return append(
      {op::Norm{static_cast<int>(size), options.epsilon}, {x}, {type(x)}, {}, std::move(shifted)});
}

}  // namespace tare
