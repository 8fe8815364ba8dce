#include "tare/tensor_graph.h"

#include <fmt/ranges.h>

#include <bit>
#include <optional>

#include "compiler/generated/nodes.h"
#include "core/error.h"
#include "core/numeric.h"
#include "tare/guest_matrix.h"

namespace tare {

std::vector<int> gen::memory_order(const Shape& shape, const Shape& strides) {
  std::vector<int> axes;
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    if (shape[axis] != 1) axes.push_back(axis);
  }
  if (strides.empty()) return axes;
  const auto distance = [&](int axis) { return std::abs(strides[axis]); };
  if (std::ranges::all_of(axes, distance)) std::ranges::stable_sort(axes, std::greater(), distance);
  return axes;
}

Shape gen::dense_strides(const Shape& shape, const Shape& like) {
  Shape strides(shape.size());
  std::vector<int> axes = memory_order(shape, like);
  for (int64_t stride = 1; !axes.empty(); axes.pop_back()) {
    strides[axes.back()] = stride;
    stride *= std::max<int64_t>(shape[axes.back()], 1);
  }
  return strides;
}

namespace {

constexpr int kMaxRank = 16;
constexpr int64_t kMaxElements = int64_t{1} << 48;

void require_shape(const Shape& shape) {
  double elements = 1;
  for (const int64_t side : shape) elements *= side < 0 ? INFINITY : std::max<double>(side, 1);
  if (std::ssize(shape) > kMaxRank || elements > kMaxElements) {
    fail("a tensor has the shape {}; expected at most {} axes and 2^48 elements", shape, kMaxRank);
  }
}

bool is_index(DType dtype) { return dtype == DType::kI32 || dtype == DType::kI64; }

void require_fit(Function function, DType dtype) {
  const bool fits = function == Function::kCopy || function >= Function::kEqual ||
                    (function >= Function::kNot    ? !gen::is_float(dtype)
                     : function >= Function::kSqrt ? gen::is_float(dtype)
                                                   : dtype != DType::kBool);
  if (!fits) fail("{} does not take {}", gen::traits_of(function).name, name_of(dtype));
}

std::vector<Shape> identity_matrix(size_t rank) {
  std::vector<Shape> matrix(rank, Shape(rank));
  for (size_t axis = 0; axis < rank; ++axis) matrix[axis][axis] = 1;
  return matrix;
}

/// The matrix of a reshape, if the axes that it merges lie in memory as one. The innermost of those
/// then takes the whole index, which is beyond its range and yet gives the right address.
std::optional<std::vector<Shape>> reshaping(const Shape& from, const Shape* strides,
                                            const Shape& to) {
  std::vector<Shape> matrix(from.size(), Shape(to.size()));
  std::vector<int> old_axes = gen::memory_order(from, {});
  std::vector<int> new_axes = gen::memory_order(to, {});
  while (!old_axes.empty()) {
    const int inner = old_axes.back();
    int64_t old_size = 1;
    int64_t new_size = 1;
    do {
      if (old_size <= new_size) {
        const int axis = old_axes.back();
        if (axis != inner && (!strides || (*strides)[axis] != (*strides)[inner] * old_size)) {
          return std::nullopt;
        }
        old_size *= from[axis];
        old_axes.pop_back();
      } else {
        matrix[inner][new_axes.back()] = new_size;
        new_size *= to[new_axes.back()];
        new_axes.pop_back();
      }
    } while (old_size != new_size);
  }
  return matrix;
}

/// Its strides, if they say exactly where its elements are.
const Shape* exact_strides(const std::vector<TensorNode>& nodes, int index) {
  const TensorNode* source = &nodes[index];
  while (source->as<gen::Reindex>()) source = &nodes[source->inputs[0]];
  return source->is_pinned || source->as<gen::Constant>() ? &nodes[index].strides : nullptr;
}

Shape broadcast_shape(const TensorGraph& graph, const std::vector<Value>& values) {
  Shape common;
  for (const Value value : values) {
    const Shape& shape = graph.shape(value);
    if (shape.size() > common.size())
      common.insert(common.begin(), shape.size() - common.size(), 1);
    for (size_t back = 1; back <= shape.size(); ++back) {
      if (common[common.size() - back] == 1)
        common[common.size() - back] = shape[shape.size() - back];
    }
  }
  return common;
}

}  // namespace

TensorGraph::TensorGraph() = default;
TensorGraph::TensorGraph(const TensorGraph& other) = default;
TensorGraph& TensorGraph::operator=(const TensorGraph& other) = default;
TensorGraph::~TensorGraph() = default;

const TensorNode& TensorGraph::node(Value x) const {
  if (x.node < 0 || x.node >= std::ssize(nodes_)) fail("a value is not one of this graph's");
  return nodes_[x.node];
}

Shape TensorGraph::shape(Value x) const { return node(x).shape; }

DType TensorGraph::dtype(Value x) const { return node(x).dtype; }

int64_t TensorGraph::extent(Value x, int axis) const {
  if (axis < 0 || axis >= node(x).rank()) fail("the shape {} has no axis {}", shape(x), axis);
  return shape(x)[axis];
}

Value TensorGraph::append(TensorNode node) {
  if (!gen::is_float(node.dtype) && !is_index(node.dtype) && node.dtype != DType::kBool) {
    fail("generated kernels do not compute with {}", name_of(node.dtype));
  }
  require_shape(node.shape);
  if (!node.as<gen::Input>() && !node.as<gen::Reindex>()) {
    node.strides = gen::dense_strides(node.shape, node.strides);
  }
  nodes_.push_back(std::move(node));
  return {static_cast<int>(nodes_.size()) - 1};
}

Value TensorGraph::input(DType dtype, const Shape& shape, const Shape& strides) {
  require_shape(shape);
  if (!strides.empty() && strides.size() != shape.size()) {
    fail("the shape {} cannot have the strides {}", shape, strides);
  }
  const Value added = append({gen::Input{inputs_},
                              dtype,
                              shape,
                              {},
                              strides.empty() ? gen::dense_strides(shape) : strides,
                              true});
  ++inputs_;
  return added;
}

Value TensorGraph::packed_input(const GuestMatrix& like) {
  const Value added =
      input(DType::kBF16, {like.rows(), like.columns()}, {like.padded_columns(), 1});
  std::get<gen::Input>(nodes_.back().op).packed_rows = like.padded_rows();
  return added;
}

Value TensorGraph::constant(double value, DType dtype) {
  if (!gen::is_float(dtype)) return cast(constant(value, DType::kF64), dtype);
  if (dtype == DType::kF64)
    return append({gen::Constant{std::bit_cast<int64_t>(value)}, dtype, {}});
  const auto bits = std::bit_cast<int32_t>(static_cast<float>(value));
  return cast(append({gen::Constant{bits}, DType::kF32, {}}), dtype);
}

Value TensorGraph::integer(int64_t value, DType dtype) {
  if (gen::is_float(dtype)) return constant(static_cast<double>(value), dtype);
  return append({gen::Constant{dtype == DType::kBool ? -int64_t{value != 0} : value}, dtype, {}});
}

Value TensorGraph::undefined(DType dtype, const Shape& shape) {
  return broadcast(append({gen::Constant{0, true}, dtype, {}}), shape);
}

Value TensorGraph::iota(int64_t count) { return append({gen::Iota{}, DType::kI64, {count}}); }

Value TensorGraph::map(Function function, const std::vector<Value>& operands) {
  const gen::FunctionTraits& traits = gen::traits_of(function);
  if (std::ssize(operands) != traits.operands) {
    fail("{} takes {} operands, but was given {}", traits.name, traits.operands, operands.size());
  }
  const DType type = dtype(operands.back());
  require_fit(function, type);
  const bool compares = function >= Function::kEqual && function != Function::kSelect;
  TensorNode added{gen::Map{function}, compares ? DType::kBool : type,
                   broadcast_shape(*this, operands)};
  for (const Value operand : operands) {
    const bool is_condition = function == Function::kSelect && added.inputs.empty();
    const DType expected = is_condition ? DType::kBool : type;
    if (dtype(operand) != expected) {
      fail("{} has an operand of {}; expected {}", traits.name, name_of(dtype(operand)),
           name_of(expected));
    }
    const Value whole = broadcast(operand, added.shape);
    added.inputs.push_back(whole.node);
    if (added.strides.empty() && node(operand).elements() == added.elements()) {
      added.strides = node(whole).strides;
    }
  }
  return append(std::move(added));
}

Value TensorGraph::cast(Value x, DType dtype) {
  if (this->dtype(x) == dtype) return x;
  return append({gen::Map{Function::kCopy}, dtype, shape(x), {x.node}, node(x).strides});
}

Value TensorGraph::reduce_at_once(Function function, Value x, std::vector<int> axes,
                                  int64_t chunk) {
  Shape kept = shape(x);
  for (const int axis : axes) kept[axis] = 1;
  if (chunk > 0) kept[axes[0]] = ceil_div(shape(x)[axes[0]], chunk);
  return append({gen::Reduce{function, std::move(axes), chunk},
                 dtype(x),
                 kept,
                 {x.node},
                 node(x).strides,
                 chunk > 0});
}

Value TensorGraph::reduce(Function function, Value x, const std::vector<int>& axes) {
  using enum Function;
  if (std::ranges::count(std::array{kAdd, kMultiply, kMax, kMin, kAnd, kOr}, function) == 0) {
    fail("cannot reduce by {}", gen::traits_of(function).name);
  }
  require_fit(function, dtype(x));
  if (gen::is_half(dtype(x))) return cast(reduce(function, cast(x, DType::kF32), axes), dtype(x));
  for (const int axis : axes) static_cast<void>(extent(x, axis));
  std::vector<int> order = gen::memory_order(shape(x), node(x).strides);
  const bool is_along_rows = !order.empty() && std::ranges::count(axes, order.back()) > 0;
  std::erase_if(order, [&](int axis) { return std::ranges::count(axes, axis) == 0; });
  if (order.empty()) return x;

  // A long reduction is cut into chunks, which gives threads work and keeps rounding errors small.
  // Down columns they are short, since each of their terms is another stream through memory.
  int64_t terms = 1;
  for (const int axis : order) terms *= shape(x)[axis];
  const bool has_many_rows = terms > 0 && node(x).elements() / terms >= 16;
  const int64_t most = !is_along_rows ? 128 : has_many_rows ? 1 << 18 : 1 << 15;
  if (terms <= most) return reduce_at_once(function, x, order, 0);
  int64_t chunk = is_along_rows ? 1 << 13 : 32;
  auto cut = order.end() - 1;
  for (; shape(x)[*cut] <= chunk; --cut) chunk /= shape(x)[*cut];
  const Value whole =
      reduce(function, reduce_at_once(function, x, {cut, order.end()}, chunk), axes);
  nodes_[whole.node].is_pinned = true;
  return whole;
}

Value TensorGraph::view(Value x, Shape shape, std::vector<Shape> matrix, Shape offsets) {
  offsets.resize(matrix.size());
  Shape strides(shape.size());
  for (size_t from = 0; from < matrix.size(); ++from) {
    for (size_t to = 0; to < shape.size(); ++to)
      strides[to] += node(x).strides[from] * matrix[from][to];
  }
  return append({gen::Reindex{std::move(matrix), std::move(offsets)},
                 dtype(x),
                 std::move(shape),
                 {x.node},
                 std::move(strides)});
}

Value TensorGraph::broadcast(Value x, const Shape& shape) {
  const Shape& from = this->shape(x);
  if (from == shape) return x;
  std::vector<Shape> matrix(from.size(), Shape(shape.size()));
  for (size_t axis = 0; axis < from.size(); ++axis) {
    const size_t to = axis + shape.size() - from.size();
    if (from.size() > shape.size() || (from[axis] != 1 && from[axis] != shape[to])) {
      fail("cannot broadcast the shape {} to {}", from, shape);
    }
    matrix[axis][to] = from[axis] == 1 ? 0 : 1;
  }
  return view(x, shape, std::move(matrix));
}

Value TensorGraph::permute(Value x, const std::vector<int>& axes) {
  std::vector<int> all(shape(x).size());
  std::iota(all.begin(), all.end(), 0);
  if (!std::ranges::is_permutation(axes, all)) fail("{} is no order of the axes {}", axes, all);
  std::vector<Shape> matrix(all.size(), Shape(all.size()));
  Shape permuted;
  for (const int axis : axes) {
    matrix[axis][permuted.size()] = 1;
    permuted.push_back(shape(x)[axis]);
  }
  return view(x, permuted, std::move(matrix));
}

Value TensorGraph::stored_copy(Value x) {
  return append({gen::Map{Function::kCopy}, dtype(x), shape(x), {x.node}, {}, true});
}

/// Whether x is a view that can take the shape, or a few maps of such views.
bool TensorGraph::reshapes_in_place(Value x, const Shape& shape, int& budget) const {
  if (reshaping(this->shape(x), exact_strides(nodes_, x.node), shape)) return true;
  --budget;
  return budget > 0 && node(x).as<gen::Map>() &&
         std::ranges::all_of(node(x).inputs,
                             [&](int input) { return reshapes_in_place({input}, shape, budget); });
}

Value TensorGraph::reshape(Value x, const Shape& shape) {
  require_shape(shape);
  if (gen::elements_in(shape) != node(x).elements()) {
    fail("cannot reshape {} to {}", this->shape(x), shape);
  }
  if (shape == this->shape(x)) return x;
  if (node(x).elements() == 0) return undefined(dtype(x), shape);
  if (auto matrix = reshaping(this->shape(x), exact_strides(nodes_, x.node), shape)) {
    return view(x, shape, std::move(*matrix));
  }
  if (int budget = 8; !reshapes_in_place(x, shape, budget)) return reshape(stored_copy(x), shape);
  TensorNode copy{node(x).op, dtype(x), shape, node(x).inputs};
  for (int& input : copy.inputs) input = reshape({input}, shape).node;
  return append(std::move(copy));
}

Value TensorGraph::slice(Value x, int axis, int64_t first, int64_t count, int64_t step) {
  const int64_t size = extent(x, axis);
  const double last = static_cast<double>(first) + static_cast<double>(count - 1) * step;
  if (count < 0 || (count > 0 && (first < 0 || first >= size || last < 0 || last >= size))) {
    fail("an axis of {} has no {} places from {} on, in steps of {}", size, count, first, step);
  }
  if (count == size && step == 1) return x;
  Shape sliced = shape(x);
  std::vector<Shape> matrix = identity_matrix(sliced.size());
  Shape offsets(sliced.size());
  sliced[axis] = count;
  matrix[axis][axis] = count > 1 ? step : 1;
  offsets[axis] = count > 0 ? first : 0;
  return view(x, sliced, std::move(matrix), std::move(offsets));
}

Value TensorGraph::overlay(Value base, Value patch, int axis, int64_t first) {
  const int64_t count = extent(patch, axis);
  Shape expected = shape(patch);
  expected[axis] = extent(base, axis);
  if (expected != shape(base) || dtype(base) != dtype(patch) || first < 0 ||
      first > expected[axis] - count) {
    fail("cannot lay {} {} over {} {} from place {} of axis {}", name_of(dtype(patch)),
         shape(patch), name_of(dtype(base)), shape(base), first, axis);
  }
  if (count == expected[axis]) return patch;
  if (count == 0) return base;
  return append({gen::Overlay{axis, first},
                 dtype(base),
                 expected,
                 {base.node, patch.node},
                 node(patch).strides});
}

Value TensorGraph::concatenate(const std::vector<Value>& parts, int axis) {
  if (parts.empty()) fail("there is nothing to concatenate");
  int64_t total = 0;
  for (const Value part : parts) total += extent(part, axis);
  Shape joined = shape(parts[0]);
  joined[axis] = total;
  Value whole = undefined(dtype(parts[0]), joined);
  for (int64_t first = 0; const Value part : parts) {
    whole = overlay(whole, part, axis, first);
    first += extent(part, axis);
  }
  return whole;
}

Value TensorGraph::pad(Value x, int axis, int64_t before, int64_t after, Value fill) {
  if (std::max(before, after) > kMaxElements || std::min(before, after) < -extent(x, axis)) {
    fail("cannot pad an axis of {} by {} and {}", extent(x, axis), before, after);
  }
  Shape padded = shape(x);
  padded[axis] += before + after;
  const int64_t cut = std::max<int64_t>(-before, 0);
  const Value kept = slice(x, axis, cut, extent(x, axis) - cut + std::min<int64_t>(after, 0));
  return overlay(broadcast(fill, padded), kept, axis, before + cut);
}

Value TensorGraph::roll(Value x, int axis, int64_t shift) {
  const int64_t size = extent(x, axis);
  if (size == 0) return x;
  const int64_t wrapped = (shift % size + size) % size;
  return concatenate({slice(x, axis, size - wrapped, wrapped), slice(x, axis, 0, size - wrapped)},
                     axis);
}

Value TensorGraph::gather(Value x, const std::vector<Value>& coordinates) {
  TensorNode added{gen::Gather{}, dtype(x), broadcast_shape(*this, coordinates), {x.node}};
  if (std::ssize(coordinates) != node(x).rank() ||
      (node(x).elements() == 0 && added.elements() > 0)) {
    fail("cannot gather from the shape {} with {} coordinates", shape(x), coordinates.size());
  }
  for (const Value coordinate : coordinates) {
    if (!is_index(dtype(coordinate))) fail("a coordinate is {}", name_of(dtype(coordinate)));
    added.inputs.push_back(broadcast(cast(coordinate, DType::kI64), added.shape).node);
  }
  // The coordinates of nothing must not be checked, even in a loop around the empty one.
  return added.elements() == 0 ? undefined(added.dtype, added.shape) : append(std::move(added));
}

Value TensorGraph::scatter_add(Value x, int axis, Value index, int64_t size) {
  if (shape(index) != Shape{extent(x, axis)} || !is_index(dtype(index)) ||
      std::max(size, extent(x, axis)) > INT32_MAX) {
    fail("cannot scatter axis {} of {} to {} places by an index of {} {}", axis, shape(x), size,
         name_of(dtype(index)), shape(index));
  }
  require_fit(Function::kAdd, dtype(x));
  if (gen::is_half(dtype(x))) {
    return cast(scatter_add(cast(x, DType::kF32), axis, index, size), dtype(x));
  }
  // The host sorts the index, and so needs it in one piece of memory.
  if (!exact_strides(nodes_, index.node) || node(index).strides[0] != 1) index = stored_copy(index);
  Shape scattered = shape(x);
  scattered[axis] = size;
  return append({gen::Scatter{axis}, dtype(x), scattered, {x.node, index.node}});
}

Value TensorGraph::segment_sum(Value x, int axis, Value starts) {
  if (node(starts).rank() != 1 || extent(starts, 0) == 0 || !is_index(dtype(starts)) ||
      extent(x, axis) > INT32_MAX) {
    fail("cannot cut axis {} of {} into segments by starts of {} {}", axis, shape(x),
         name_of(dtype(starts)), shape(starts));
  }
  require_fit(Function::kAdd, dtype(x));
  if (gen::is_half(dtype(x))) {
    return cast(segment_sum(cast(x, DType::kF32), axis, starts), dtype(x));
  }
  Shape summed = shape(x);
  summed[axis] = extent(starts, 0) - 1;
  return append(
      {gen::Scatter{axis, true}, dtype(x), summed, {x.node, cast(starts, DType::kI64).node}});
}

void TensorGraph::add_result(Value x, Shape strides, int input) {
  const Shape& sides = shape(x);
  bool is_one_to_one = strides.size() == sides.size();
  if (is_one_to_one && node(x).elements() > 0) {
    std::vector<int> axes = gen::memory_order(sides, strides);
    for (int64_t span = 1; !axes.empty(); axes.pop_back()) {
      is_one_to_one &= strides[axes.back()] >= span;
      span += strides[axes.back()] * (sides[axes.back()] - 1);
    }
  }
  if (!is_one_to_one) fail("a result of the shape {} cannot have the strides {}", sides, strides);
  for (size_t axis = 0; axis < sides.size(); ++axis) strides[axis] *= sides[axis] == 1 ? 0 : 1;

  // A view that only renames axes is stored as its source, which can then share a kernel.
  int stored = x.node;
  while (const auto* reindex = nodes_[stored].as<gen::Reindex>()) {
    const TensorNode& source = nodes_[nodes_[stored].inputs[0]];
    Shape renamed(source.shape.size());
    bool renames = source.elements() == nodes_[stored].elements();
    for (const int axis : gen::memory_order(source.shape, {})) {
      const Shape& row = reindex->matrix[axis];
      const size_t to = std::ranges::find(row, 1) - row.begin();
      renames = renames && to < row.size() && nodes_[stored].shape[to] == source.shape[axis];
      if (renames) renamed[axis] = strides[to];
    }
    if (!renames) break;
    stored = nodes_[stored].inputs[0];
    strides = renamed;
  }
  const TensorNode& source = nodes_[stored];
  const bool can_move =
      !source.is_pinned || (source.as<gen::Reduce>() && source.strides == strides);
  if (!can_move || source.inputs.empty() ||
      std::ranges::count(results_, stored, &TensorResult::node) > 0) {
    stored = map(Function::kCopy, {{stored}}).node;
  }
  results_.push_back({stored, std::move(strides), input});
}

void TensorGraph::output(Value x, const Shape& strides) {
  add_result(x, strides.empty() ? gen::dense_strides(shape(x)) : strides, -1);
}

void TensorGraph::update(Value input, Value x) {
  if (!node(input).as<gen::Input>() || node(input).is_packed() || shape(input) != shape(x) ||
      dtype(input) != dtype(x) ||
      std::ranges::count(results_, input.node, &TensorResult::input) > 0) {
    fail("only an input can be updated, once, and by a value of its own shape and type");
  }
  add_result(x, node(input).strides, input.node);
}

}  // namespace tare
