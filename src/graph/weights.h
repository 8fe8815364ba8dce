// A plan's matrices and vectors, on its device.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "graph/graph.h"
#include "kernels/backend.h"

namespace tare {

class LoadedWeights {
 public:
  using Progress = std::function<void(int64_t done, int64_t total)>;

  /// Throws before reading any matrix if they would not fit.
  LoadedWeights(Backend& backend, const std::vector<Node>& nodes, Weights weights,
                const Progress& on_progress);

  /// The matrix that a node reads.
  [[nodiscard]] const PackedMatrix& matrix(int node) const { return *matrix_of_[node]; }
  /// Its bias, norm weights, frequencies or constant row. Null if it has none.
  [[nodiscard]] float* vector(int node) const { return vector_of_[node]; }

  [[nodiscard]] int64_t bytes() const { return bytes_; }
  [[nodiscard]] int64_t source_bytes() const { return source_bytes_; }

 private:
  void load_vectors(Backend& backend, const std::vector<Node>& nodes);

  std::map<std::string, std::unique_ptr<PackedMatrix>> matrices_;
  std::vector<const PackedMatrix*> matrix_of_;
  Buffer vectors_;
  std::vector<float*> vector_of_;
  int64_t bytes_ = 0;
  int64_t source_bytes_ = 0;
};

}  // namespace tare
