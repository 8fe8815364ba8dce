// Compressed sparse rows on the host, built from users' arrays.
#pragma once

#include <span>
#include <vector>

#include "kernels/sparse/pattern.h"

namespace tare::csr {

using Indices = std::vector<int32_t>;

/// Leaves room for kernels to count a little past the end.
constexpr int64_t kMostEntries = INT32_MAX - 1024;

struct Csr {
  int rows = 0;
  int columns = 0;
  Indices starts;  ///< Of the entries of the row in each place, and their end.
  Indices order;   ///< The row in each place. Empty if that is its own.
  /// As in Pattern, with kColumnsAhead more.
  Indices wide_columns;
  std::vector<uint16_t> narrow_columns;
  Indices positions;
  /// At most one has values.
  std::vector<float> floats;
  std::vector<double> doubles;

  [[nodiscard]] int entries() const { return starts.back(); }
  [[nodiscard]] int row_in(int place) const { return order.empty() ? place : order[place]; }
  [[nodiscard]] int size_in(int place) const { return starts[place + 1] - starts[place]; }
  [[nodiscard]] int column(int entry) const {
    return wide_columns.empty() ? narrow_columns[entry] : wide_columns[entry];
  }
  [[nodiscard]] int position(int entry) const {
    return positions.empty() ? entry : positions[entry];
  }
  [[nodiscard]] Values values() const {
    if (!doubles.empty()) return {doubles.data(), DType::kF64};
    return {floats.empty() ? nullptr : floats.data(), DType::kF32};
  }
};

/// These check all that they are given. See SparseMatrix.
Csr from_compressed(int64_t rows, int64_t columns, const View<1>& starts,
                    const View<1>& column_indices, const View<1>& values, bool sum_repeats);
Csr from_coordinates(int64_t rows, int64_t columns, const View<1>& row_indices,
                     const View<1>& column_indices, const View<1>& values, bool sum_repeats);

Csr transpose_of(const Csr& a);
/// The same matrix, with those rows in its places. Those of `a` must be in their own.
Csr with_order(const Csr& a, Indices order);

/// Copies I32 or I64 indices, and throws unless each is below `end`.
Indices checked_indices(const char* name, const View<1>& indices, int64_t end);

}  // namespace tare::csr
