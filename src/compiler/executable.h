// A plan with its weights and buffers on a device: it turns nodes into kernel calls.
#pragma once

#include <vector>

#include "compiler/plan.h"
#include "compiler/tuning.h"
#include "compiler/weights.h"

namespace tare {

class Executable {
 public:
  /// Plans the graph and packs its weights. Throws first if they would not fit the device.
  /// `device` must outlive it.
  Executable(dev::Device& device, const Graph& graph, const LoadOptions& options);

  [[nodiscard]] dev::Device& device() const { return device_; }
  [[nodiscard]] const Plan& plan() const { return plan_; }
  [[nodiscard]] const LoadedWeights& weights() const { return weights_; }
  /// Whether its launches are nothing but kernels, which a device can record.
  [[nodiscard]] bool is_recordable() const;

  /// Takes the memory for batches up to that size, in place of any that it had. On a GPU, it first
  /// tunes the matmuls that have not been timed there.
  void reserve(int rows, int outputs);
  void launch(const Batch& batch) { launch(batch, 0, plan_.launches.size()); }
  /// Only the launches from `begin` to `end`, on a batch that begins at item `first` of the slots.
  void launch(const Batch& batch, size_t begin, size_t end, int first = 0);

  /// Where a value is, in a batch of that size.
  [[nodiscard]] Rows rows(Value value, const Extent& size) const;
  [[nodiscard]] Rows result(const Extent& size) const {
    return rows({static_cast<int>(plan_.nodes.size()) - 1}, size);
  }

 private:
  friend class Launcher;

  void tune(int rows, int outputs);

  dev::Device& device_;
  Plan plan_;
  LoadedWeights weights_;
  Tuning tuning_;
  bool tunes_;
  int early_norm_ = -1;  ///< A prologue that the launch before its own has just done.
  decltype(LoadOptions::observer) observer_;
  std::vector<Buffer> slots_;
  Buffer update_scratch_;
};

}  // namespace tare
