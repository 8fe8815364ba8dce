// The factors of a CP model, on the host and on a tensor's device, and the products that take them.
#pragma once

#include <Eigen/Core>

#include "sparse/tensor/layout.h"

namespace tare::csr {

/// Its columns are padded with zeros, to a multiple of kFactorLine.
using Dense = Eigen::Matrix<double, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

/// Has the tensor to itself while it lasts. Products are summed over the ranks, if there are any.
class Factors {
 public:
  Factors(SparseTensor::State& tensor, int64_t rank, comm::Communicator* ranks = nullptr);

  [[nodiscard]] int modes() const { return static_cast<int>(tensor_.shape.size()); }
  [[nodiscard]] int size(int mode) const { return tensor_.shape[mode]; }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int width() const { return round_up(rank_, kFactorLine); }
  const Dense& operator[](int mode) const { return on_host_[mode]; }

  void set(int mode, Dense factor);
  /// From F64 [at most the mode's size, rank].
  [[nodiscard]] Dense padded(int mode, const DenseRows& rows) const;

  Dense mttkrp(int mode);
  /// The same with the model's values for the tensor's, where `own` is that mode's factor. Row by
  /// row, that is the matrix of completion's normal equations times `own`.
  Dense mttkrp_of_model(int mode, const Dense& own);

  /// In the order of the ranks, so that all get the same bits.
  void sum_over_ranks(std::span<double> values) const;

  /// a^T b and a b, for an `a` of many rows.
  Dense inner_product(const Dense& a, const Dense& b);
  Dense product(const Dense& a, const Dense& b);

 private:
  MttkrpCall call_for(int mode);
  Dense run(const MttkrpCall& call);

  SparseTensor::State& tensor_;
  std::scoped_lock<ForkSafeMutex> lock_;
  dev::Device& device_;
  int rank_;
  comm::Communicator* ranks_;
  std::vector<Dense> on_host_;
  std::vector<Buffer> on_device_;
  Buffer out_;
  Buffer predicted_;
};

}  // namespace tare::csr
