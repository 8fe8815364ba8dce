// The nodes of a TensorGraph. Each says how to compute one element, given its index.
#pragma once

#include <algorithm>
#include <array>
#include <functional>
#include <numeric>
#include <string_view>
#include <utility>
#include <variant>

#include "tare/tensor_graph.h"

namespace tare::gen {

struct Input {
  int number;
  /// If not zero, it is a GuestMatrix with so many padded rows. Its strides are its decoded rows'.
  int packed_rows = 0;
};

struct Constant {
  int64_t bits;  ///< Of the type in which its own is computed.
  bool is_undefined = false;
};

struct Iota {};

/// Its inputs have its shape. kCopy also casts.
struct Map {
  Function function;
};

/// The source's index along axis a is offsets[a] + matrix[a] . index.
struct Reindex {
  std::vector<Shape> matrix;
  Shape offsets;
};

/// Inputs: the base and the patch.
struct Overlay {
  int axis;
  int64_t first;
};

/// Inputs: the source, and then a coordinate for each of its axes.
struct Gather {};

struct Reduce {
  Function function;
  std::vector<int> axes;  ///< The outermost in memory comes first.
  /// If not zero, the first of those axes keeps a result for each so many places.
  int64_t chunk = 0;
};

/// Inputs: the source, and the index or else the start of each row's edges.
struct Scatter {
  int axis;
  bool has_starts = false;
};

struct FunctionTraits {
  std::string_view name;  ///< In the prelude, and in explanations.
  int operands;
  int cost;  ///< About the instructions that it takes.
};

inline const FunctionTraits& traits_of(Function function) {
  static constexpr std::array<FunctionTraits, 29> kTraits = {{
      {"copy", 1, 0},
      {"negate", 1, 1},
      {"magnitude", 1, 1},
      {"add", 2, 1},
      {"subtract", 2, 1},
      {"multiply", 2, 1},
      {"divide", 2, 4},
      {"maximum", 2, 2},
      {"minimum", 2, 2},
      {"square_root", 1, 6},
      {"exponential", 1, 14},
      {"exp_minus_1", 1, 60},
      {"logarithm", 1, 20},
      {"log_1_plus", 1, 25},
      {"hyperbolic_tan", 1, 25},
      {"error_function", 1, 25},
      {"sine", 1, 60},
      {"cosine", 1, 60},
      {"power", 2, 60},
      {"round_down", 1, 6},
      {"round_even", 1, 4},
      {"invert", 1, 1},
      {"both", 2, 1},
      {"either", 2, 1},
      {"differ", 2, 1},
      {"equal", 2, 1},
      {"less", 2, 1},
      {"at_most", 2, 1},
      {"choose", 3, 1},
  }};
  static_assert(kTraits.size() == static_cast<size_t>(Function::kSelect) + 1);
  return kTraits.at(static_cast<size_t>(function));
}

inline bool is_half(DType dtype) { return dtype == DType::kF16 || dtype == DType::kBF16; }
inline bool is_float(DType dtype) {
  return is_half(dtype) || dtype == DType::kF32 || dtype == DType::kF64;
}

inline int64_t elements_in(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

/// The axes longer than 1, from the outermost in memory to the innermost. Strides that repeat
/// elements tell no order, and give the row-major one.
std::vector<int> memory_order(const Shape& shape, const Shape& strides);
/// Strides without gaps, in the order of `like`. Those of axes no longer than 1 are zero.
Shape dense_strides(const Shape& shape, const Shape& like = {});

}  // namespace tare::gen

namespace tare {

struct TensorNode {
  std::variant<gen::Input, gen::Constant, gen::Iota, gen::Map, gen::Reindex, gen::Overlay,
               gen::Gather, gen::Reduce, gen::Scatter>
      op;
  DType dtype;
  Shape shape;
  std::vector<int> inputs = {};
  /// Those that it has if it is stored. A Reindex has those that it would have as a view.
  Shape strides = {};
  /// Whether it is always read from memory, with those strides, and never computed by its readers.
  bool is_pinned = false;

  template <class T>
  [[nodiscard]] const T* as() const {
    return std::get_if<T>(&op);
  }
  [[nodiscard]] bool is_packed() const {
    return as<gen::Input>() && as<gen::Input>()->packed_rows > 0;
  }
  [[nodiscard]] int rank() const { return static_cast<int>(shape.size()); }
  [[nodiscard]] int64_t elements() const { return gen::elements_in(shape); }
  [[nodiscard]] int64_t bytes() const { return elements() * (bits_of(dtype) / 8); }
};

struct TensorResult {
  int node;
  Shape strides;
  int input = -1;  ///< The node that it is written over, unless it is an output.
};

}  // namespace tare
