// A graph of plain operations on whole tensors, for which a TensorProgram generates kernels.
#pragma once

#include <cstdint>
#include <vector>

#include "tare/dtype.h"
#include "tare/error.h"
#include "tare/graph.h"

namespace tare {

class GuestMatrix;
struct TensorNode;
struct TensorResult;

/// A number for each axis, of which there are at most 16. Strides count elements.
using Shape = std::vector<std::int64_t>;

/// A function of the elements at one place in its operands, which all have one type.
enum class Function : std::uint8_t {
  kCopy,
  kNegate,
  kAbs,
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,  ///< Integers are rounded towards zero, and give zero if divided by it.
  kMax,     ///< Like kMin, it is NaN if either operand is.
  kMin,
  // Of floats.
  kSqrt,
  kExp,
  kExpm1,
  kLog,
  kLog1p,
  kTanh,
  kErf,
  kSin,
  kCos,
  kPow,
  kFloor,
  kRound,  ///< Halves go to the even side.
  // Of integers and booleans, bit by bit.
  kNot,
  kAnd,
  kOr,
  kXor,
  // These give booleans.
  kEqual,
  kLess,
  kLessEqual,
  kSelect,  ///< The second operand where the first, a boolean, is true, and otherwise the third.
};

/// Each method adds an operation, and throws if its operands do not fit. Elements are F64, F32,
/// F16, BF16, I64, I32 or BOOL, and every result is rounded to its type. Axes count from zero.
class TARE_API TensorGraph {
 public:
  TensorGraph();
  TensorGraph(const TensorGraph& other);
  TensorGraph& operator=(const TensorGraph& other);
  ~TensorGraph();

  /// Without strides, it is row-major.
  Value input(DType dtype, const Shape& shape, const Shape& strides = {});
  /// A BF16 input whose address is that of a GuestMatrix with the same sides and device. Kernels
  /// that go through it row by row decode as many rows at a time as stay in the cache.
  Value packed_input(const GuestMatrix& like);
  /// These two have no axes.
  Value constant(double value, DType dtype = DType::kF32);
  Value integer(std::int64_t value, DType dtype = DType::kI64);
  /// Elements that will be overlaid, and so may be anything.
  Value undefined(DType dtype, const Shape& shape);
  /// 0, 1, 2 and so on, as I64.
  Value iota(std::int64_t count);

  /// The operands are broadcast to one shape, as in NumPy.
  Value map(Function function, const std::vector<Value>& operands);
  Value cast(Value x, DType dtype);
  /// By kAdd, kMultiply, kMax, kMin, kAnd or kOr. The axes stay, with a size of 1. The order of
  /// the terms depends only on the shapes, the strides and the device.
  Value reduce(Function function, Value x, const std::vector<int>& axes);

  Value broadcast(Value x, const Shape& shape);
  Value permute(Value x, const std::vector<int>& axes);
  Value reshape(Value x, const Shape& shape);
  /// `count` places along an axis. The step may be negative.
  Value slice(Value x, int axis, std::int64_t first, std::int64_t count, std::int64_t step = 1);
  /// `base`, with `patch` in its place from `first` on along an axis.
  Value overlay(Value base, Value patch, int axis, std::int64_t first);
  Value concatenate(const std::vector<Value>& parts, int axis);
  /// A negative amount cuts. `fill` has no axes.
  Value pad(Value x, int axis, std::int64_t before, std::int64_t after, Value fill);
  Value roll(Value x, int axis, std::int64_t shift);

  /// The elements of x at these coordinates, one for each of its axes, broadcast to one shape.
  /// A coordinate that is out of range fails the run.
  Value gather(Value x, const std::vector<Value>& coordinates);
  /// `size` places along an axis. Place i has the sum of those slices of x, in their order, whose
  /// element of `index` is i. `index` has one axis, with fewer than 2^31 places.
  Value scatter_add(Value x, int axis, Value index, std::int64_t size);
  /// Place i along an axis has the sum of the slices of x from starts[i] up to starts[i + 1], as a
  /// row of a CSR matrix has. A start that is out of range fails the run.
  Value segment_sum(Value x, int axis, Value starts);

  /// Makes x the next output. Its strides must give each element a place of its own.
  void output(Value x, const Shape& strides = {});
  /// Has x written over an input. Other operations still see what that input held before.
  void update(Value input, Value x);

  [[nodiscard]] Shape shape(Value x) const;
  [[nodiscard]] DType dtype(Value x) const;
  [[nodiscard]] int inputs() const { return inputs_; }
  /// For Tare's own use.
  [[nodiscard]] const std::vector<TensorNode>& nodes() const { return nodes_; }
  [[nodiscard]] const std::vector<TensorResult>& results() const { return results_; }

 private:
  [[nodiscard]] const TensorNode& node(Value x) const;
  [[nodiscard]] std::int64_t extent(Value x, int axis) const;
  Value append(TensorNode node);
  Value view(Value x, Shape shape, std::vector<Shape> matrix, Shape offsets = {});
  Value stored_copy(Value x);
  Value reduce_at_once(Function function, Value x, std::vector<int> axes, std::int64_t chunk);
  [[nodiscard]] bool reshapes_in_place(Value x, const Shape& shape, int& budget) const;
  void add_result(Value x, Shape strides, int input);

  std::vector<TensorNode> nodes_;
  std::vector<TensorResult> results_;
  int inputs_ = 0;
};

}  // namespace tare
