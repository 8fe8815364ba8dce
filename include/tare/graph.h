// A graph of plain operations on rows of numbers. It knows no device or format: a Program plans it.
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

/// The result of one operation.
struct Value {
  int node = -1;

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
  /// x * weights^T, for weights [out, in].
  Value linear(Value x, const Tensor& weights);
  Value add_bias(Value x, const Tensor& bias);
  Value add(Value a, Value b);
  Value multiply(Value a, Value b);
  Value scale(Value x, float factor);
  Value activate(Value x, Activation activation);
  /// Normalises each group of as many elements as `weights` has: a whole row, or each part of one.
  Value rms_norm(Value x, const Tensor& weights, NormOptions options = {});

  [[nodiscard]] int width(Value x) const;
  /// For Tare's own use, in an order in which they can run.
  [[nodiscard]] const std::vector<Node>& nodes() const { return nodes_; }

 protected:
  Value append(Node node);
  [[nodiscard]] const Node& at(Value x) const;

 private:
  std::vector<Node> nodes_;
  std::map<std::string, Tensor> matrices_;
  int inputs_ = 0;
};

}  // namespace tare
