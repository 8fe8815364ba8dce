// Matrices that are made of others as they are read, mostly by going through them as rows of
// floats.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "core/tensor_source.h"

namespace tare {

/// How much an error in each column of a matrix counts: the mean square of that input channel,
/// relative to the median channel's. Every value is positive.
using Importance = std::vector<float>;

/// Fills `into` with whole rows of a plain vector or matrix, from row `first` on.
void read_rows(const TensorSource& source, int64_t first, std::span<float> into);

constexpr std::string_view kTransposed = "^T";

/// Its name ends in kTransposed. That of an encoded matrix has the decoded weights, in F32.
TensorSource transposed(TensorSource matrix);

/// Sums over the rows. They are finite if and only if every weight is.
struct ColumnSums {
  std::vector<double> magnitudes;
  std::vector<double> squares;
};

ColumnSums sum_columns(const TensorSource& source);

/// Codes one row, and may spoil `weights`. Several threads may call it at once.
using RowCoder = std::function<void(std::span<float> weights, std::span<std::byte> row)>;

/// A matrix of that type and encoding, whose rows are coded from `source` whenever they are read.
TensorSource recode(TensorSource source, DType dtype, Encoding encoding, RowCoder coder);

}  // namespace tare
