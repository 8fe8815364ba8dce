// A plan's matrices and vectors, on its device.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "graph/load_options.h"
#include "graph/node.h"
#include "kernels/offload.h"

namespace tare {

/// A node's bias, norm weights, frequencies, experts' scales or constant row, if it has any.
std::span<const float> vector_in(const Node& node);

class LoadedWeights {
 public:
  /// Throws before reading any matrix if they would not fit. `nodes` must outlive it.
  LoadedWeights(Backend& backend, const std::vector<Node>& nodes, const LoadOptions& options);

  /// The matrix that a node reads. One that is not resident is packed now, for the caller alone.
  [[nodiscard]] std::shared_ptr<const PackedMatrix> matrix(int node);
  /// Its vector_in. Null if it has none.
  [[nodiscard]] float* vector(int node) const { return vector_of_[node]; }

  [[nodiscard]] int64_t bytes() const { return bytes_; }
  [[nodiscard]] int64_t dense_bytes() const { return dense_bytes_; }
  /// Those of the experts that one token does not choose.
  [[nodiscard]] int64_t idle_bytes() const;
  /// Whether all of every matrix stays on the device.
  [[nodiscard]] bool is_resident() const { return is_resident_; }

 private:
  struct Entry {
    const TensorSource* source = nullptr;
    int64_t bytes = 0;  ///< An estimate, until it has been packed.
    const op::ExpertMatmul* experts = nullptr;
    std::optional<Split> split = {};
    std::shared_ptr<const PackedMatrix> resident = {};
  };

  std::shared_ptr<const PackedMatrix> pack(Entry& entry);
  void load_vectors(const std::vector<Node>& nodes);

  Backend& backend_;
  Weights weights_;
  std::map<std::string, Entry> entries_;
  std::vector<Entry*> entry_of_;
  Buffer vectors_;
  std::vector<float*> vector_of_;
  int64_t bytes_ = 0;
  int64_t dense_bytes_ = 0;
  bool is_resident_ = true;
};

}  // namespace tare
