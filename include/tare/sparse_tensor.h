// Sparse tensors of three to five modes, and their CP decompositions, in F64.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "tare/sparse.h"

namespace tare {

namespace comm {
class Communicator;
}

/// The entry at (i, j, k) is the sum over r of weights[r] * A[i][r] * B[j][r] * C[k][r].
struct CpModel {
  std::vector<double> weights;               ///< The largest first.
  std::vector<std::vector<double>> factors;  ///< Each is [size, rank], with columns of norm 1.
  double fit = 0;                            ///< 1 - |tensor - model| / |tensor|
  int iterations = 0;

  /// `indices` are I32 or I64 [entries, modes].
  [[nodiscard]] TARE_API std::vector<double> predict(const View<1>& indices) const;
};

struct CpOptions {
  int rank = 16;  ///< At most 1,024.
  std::uint64_t seed = 0;
  int max_iterations = 1000;
  double tolerance = 1e-4;  ///< It stops when an iteration changes the fit by less.
  /// Completion's penalty on the factors' squares, for values whose mean square is scaled to 1.
  double regularization = 1e-2;
  std::optional<CpModel> start;  ///< In place of random factors.
  /// Ranks of the CPU that each hold some of the entries, and all of any that repeat. They call
  /// together, with the same shape and options, and get the same model.
  comm::Communicator* ranks = nullptr;
  /// Is told of the iterations that are done, and may throw to stop.
  std::function<void(std::int64_t done, std::int64_t total)> on_progress;
};

/// Holds its entries once for each mode, on its device. Copies share them.
class TARE_API SparseTensor {
 public:
  enum class Repeats : std::uint8_t { kSum, kMean };

  /// `indices` are I32 or I64 [entries, modes], in any order, and `values` are finite F32 or F64.
  /// There may be 429 million entries, and sizes below 2^31 - 1024. All arguments are on the host.
  SparseTensor(std::span<const std::int64_t> shape, const View<1>& indices, const View<1>& values,
               Repeats repeats = Repeats::kSum, const DeviceOptions& device = {Device::kCpu});

  [[nodiscard]] std::vector<std::int64_t> shape() const;
  [[nodiscard]] int entries() const;
  /// What mttkrp() reads of the tensor, and whether that is a tree of fibres or plain coordinates.
  [[nodiscard]] std::int64_t bytes(int mode) const;
  [[nodiscard]] bool has_fibres(int mode) const;

  /// Row i of `out` is the sum, over the entries with i in that mode, of the value times their rows
  /// of the other modes' factors. All are F64 [size, rank]. The mode's own factor is not read.
  void mttkrp(int mode, std::span<const DenseRows> factors, const DenseRows& out) const;

  /// Alternating least squares, for a tensor whose other entries are zeros.
  [[nodiscard]] CpModel decompose(const CpOptions& options = {}) const;
  /// The same for one whose other entries are unknown. The fit is that of the known ones.
  [[nodiscard]] CpModel complete(const CpOptions& options = {}) const;
  /// Adds these entries to a model of earlier ones, whose shape may be smaller. The model stands in
  /// for them, in the fit too, so they are not needed. Its rank and factors replace the options'.
  [[nodiscard]] CpModel update(const CpModel& earlier, const CpOptions& options = {}) const;

  struct State;

 private:
  std::shared_ptr<State> state_;
};

}  // namespace tare
