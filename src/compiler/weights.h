// A plan's matrices and vectors, on its device.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "compiler/fused.h"
#include "compiler/load_options.h"
#include "kernels/low_rank/low_rank.h"

namespace tare {

class LoadedWeights {
 public:
  /// Throws before reading any matrix if they would not fit. `nodes` must outlive it.
  LoadedWeights(dev::Device& device, const PlanNodes& nodes, const LoadOptions& options);

  /// The matrix that a node reads. One that is not resident is packed now, for the caller alone.
  [[nodiscard]] std::shared_ptr<const PackedMatrix> matrix(int node);
  /// The low-rank updates of that matrix. Null if it has none.
  [[nodiscard]] const PackedUpdates* updates(int node) const { return updates_of_[node].get(); }
  /// Its vector. Null if it has none.
  [[nodiscard]] float* vector(int node) const { return vector_of_[node]; }

  /// As held, and in their plain type. A matrix that is not resident is estimated until it is used.
  [[nodiscard]] int64_t bytes() const { return bytes_; }
  [[nodiscard]] int64_t dense_bytes() const { return dense_bytes_; }
  /// Of all adapters, which those leave out.
  [[nodiscard]] int64_t update_bytes() const { return update_bytes_; }
  /// Those that one row does not read: of experts that it does not choose, and of tables.
  [[nodiscard]] int64_t idle_bytes() const;
  /// Whether all of every matrix stays on the device.
  [[nodiscard]] bool is_resident() const { return is_resident_; }

 private:
  struct Entry {
    const TensorSource* source = nullptr;
    int64_t bytes = 0;      ///< An estimate, until it has been packed.
    double share_read = 0;  ///< By one row.
    std::optional<Split> split = {};
    std::shared_ptr<const PackedMatrix> resident = {};
  };

  std::shared_ptr<const PackedMatrix> pack(Entry& entry);
  void load_vectors(const PlanNodes& nodes);

  dev::Device& device_;
  Weights weights_;
  std::shared_ptr<Offload> offload_;
  std::map<std::string, Entry> entries_;
  std::vector<Entry*> entry_of_;
  std::vector<std::unique_ptr<PackedUpdates>> updates_of_;
  Buffer vectors_;
  std::vector<float*> vector_of_;
  int64_t bytes_ = 0;
  int64_t dense_bytes_ = 0;
  int64_t update_bytes_ = 0;
  bool is_resident_ = true;
};

}  // namespace tare
