// A graph of plain operations on tensors. It knows no device or format: a Program plans it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "tare/activation.h"
#include "tare/dtype.h"
#include "tare/error.h"

namespace tare {

struct Node;
struct TensorSource;
struct Type;

/// Weights of F32, F16 or BF16.
class TARE_API Tensor {
 public:
  /// `data` is row-major, and must last until every Program that reads it has been made. One name
  /// stands for one tensor, which is held once however often it is used.
  Tensor(std::string name, DType dtype, std::vector<std::int64_t> shape,
         std::span<const std::byte> data);
  Tensor(TensorSource source);  // NOLINT(google-explicit-constructor): Tare's own weights

 private:
  friend class Graph;

  std::shared_ptr<const TensorSource> source_;
  const void* data_ = nullptr;
};

/// A result of one operation. Its first axis is the rows that a program is run on, and operations
/// work along its last.
struct Value {
  int node = -1;
  int result = 0;

  bool operator==(const Value&) const = default;
};

struct NormOptions {
  float epsilon = 1e-6F;
  float weight_offset = 0;  ///< Added to every weight.
};

/// Each method adds one operation, and throws if the shapes do not fit. The last one added is the
/// graph's result. Vectors are read at once, and matrices only when the graph is loaded.
class TARE_API Graph {
 public:
  Graph();
  Graph(const Graph& other);
  Graph(Graph&& other) noexcept;
  Graph& operator=(Graph other) noexcept;
  ~Graph();

  /// Rows that the caller supplies.
  Value input(int width);
  /// The same with more axes, of which `shape` leaves out the first.
  Value input(std::vector<int> shape);
  /// x * weights^T, for weights [out, in].
  Value linear(Value x, const Tensor& weights);
  Value add_bias(Value x, const Tensor& bias);
  Value add(Value a, Value b);
  Value multiply(Value a, Value b);
  Value scale(Value x, float factor);
  Value activate(Value x, Activation activation);
  /// Normalises each group of as many elements as `weights` has: a whole row, or each part of one.
  Value rms_norm(Value x, const Tensor& weights, NormOptions options = {});
  /// Gives each row a mean of 0 and a variance of 1, and then the weights and the bias.
  Value layer_norm(Value x, const Tensor& weights, const Tensor& bias, float epsilon = 1e-5F);
  /// Leaves a width of 1. The maximum of a row with a NaN is NaN.
  Value reduce(Value x, Reduction reduction);
  /// Repeats a value whose width is 1.
  Value broadcast(Value x, int width);
  /// `width` columns, from column `first` on. Like `split`, it copies nothing.
  Value slice(Value x, int first, int width);
  /// Consecutive columns, which add up to all. As the graph's result, it gives the first part.
  std::vector<Value> split(Value x, const std::vector<int>& widths);

  /// Without its first axis.
  [[nodiscard]] const std::vector<int>& shape(Value x) const;
  [[nodiscard]] int width(Value x) const { return shape(x).back(); }
  /// For Tare's own use, in an order in which they can run.
  [[nodiscard]] const std::vector<Node>& nodes() const { return nodes_; }

 protected:
  Value append(Node node);
  [[nodiscard]] const Type& type(Value x) const;

 private:
  std::vector<Node> nodes_;
  std::map<std::string, Tensor> matrices_;
  int inputs_ = 0;
};

}  // namespace tare
