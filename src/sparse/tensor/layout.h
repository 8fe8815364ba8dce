// A sparse tensor's entries, sorted once for each mode.
#pragma once

#include <mutex>

#include "core/ending.h"
#include "kernels/mttkrp/mttkrp.h"
#include "sparse/plan.h"
#include "tare/sparse_tensor.h"

namespace tare {
namespace csr {

/// Distinct entries, sorted by their coordinates in the modes of `order`, the first foremost.
struct Coordinates {
  std::vector<int> shape;
  std::vector<int> order;
  std::vector<Indices> of_mode;
  std::vector<double> values;
};

/// Checks all that it is given. The largest mode comes last, which makes the longest fibres.
Coordinates read_coordinates(std::span<const int64_t> shape, const View<1>& indices,
                             const View<1>& values, SparseTensor::Repeats repeats);

/// Each mode's coordinates of I32 or I64 [entries, modes]. It throws unless all are in the shape.
std::vector<Indices> checked_coordinates(std::span<const int> shape, const View<1>& indices);

class ModeLayout {
 public:
  ModeLayout(const Coordinates& all, int mode);
  ModeLayout(const ModeLayout&) = delete;
  ModeLayout& operator=(const ModeLayout&) = delete;

  /// Completes it.
  void place_on(dev::Device& device);
  [[nodiscard]] int64_t bytes() const { return plan_->arrays.bytes(); }

  std::vector<int> others;  ///< The modes of the kernel's factors.
  Fibres fibres;
  Values values;

 private:
  Csr rows_;  ///< Has the starts of the rows' fibres, and the entries' values.
  Indices starts_;
  Indices wide_;  ///< The leaves, and then the other coordinates.
  std::vector<uint16_t> narrow_;
  int entries_;
  std::optional<Plan> plan_;
};

}  // namespace csr

struct SparseTensor::State {
  explicit State(const DeviceOptions& options) : devices(options) {}

  csr::JobDevices devices;
  ForkSafeMutex in_use;
  std::vector<int> shape;
  int entries = 0;
  double squares = 0;  ///< The sum of those of the values.
  std::vector<std::unique_ptr<csr::ModeLayout>> layouts;
};

}  // namespace tare
