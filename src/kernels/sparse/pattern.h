// A sparse matrix as kernels read it: compressed rows, cut into pieces of bounded length.
#pragma once

#include <type_traits>

#include "core/view.h"

namespace tare::csr {

/// Consecutive entries of one row, which one worker takes.
struct alignas(16) Piece {
  int row;
  int begin;
  int end;
  /// A whole row goes straight to the result, and has no slot: -1. The pieces of a longer row go to
  /// slots of partial results, which are then merged in order.
  int slot : 31;
  bool is_first : 1;  ///< Of its row.

  [[nodiscard]] TARE_HOST_DEVICE int size() const { return end - begin; }
  [[nodiscard]] TARE_HOST_DEVICE bool is_whole() const { return slot < 0; }
};

/// A row of several pieces.
struct CutRow {
  int row;
  int first_slot;
  int slots;
  int size;  ///< In entries.
};

/// So many columns past the last entry's may be read, and are zero.
constexpr int kColumnsAhead = 64;

/// Where a matrix's entries are. Pieces may come in any order of rows.
struct Pattern {
  const Piece* pieces = nullptr;
  int piece_count = 0;
  const CutRow* cut_rows = nullptr;
  int cut_row_count = 0;
  int slots = 0;
  /// One of the two is null: columns take 16 bits where they fit.
  const int32_t* wide_columns = nullptr;
  const uint16_t* narrow_columns = nullptr;
  /// Each entry's position in the caller's arrays, or null if that is its own.
  const int32_t* positions = nullptr;

  [[nodiscard]] TARE_HOST_DEVICE int column(int entry) const {
    return wide_columns != nullptr ? wide_columns[entry] : narrow_columns[entry];
  }
  [[nodiscard]] TARE_HOST_DEVICE int position(int entry) const {
    return positions != nullptr ? positions[entry] : entry;
  }
};

/// The entries' values, in F32 or F64. Without data, all are 1.
struct Values {
  const void* data = nullptr;
  DType dtype = DType::kF32;
  const int32_t* positions = nullptr;  ///< As in Pattern.

  template <class Sum>
  [[nodiscard]] TARE_HOST_DEVICE Sum at(int entry) const {
    if (data == nullptr) return 1;
    const int index = positions != nullptr ? positions[entry] : entry;
    if (dtype == DType::kF32) return static_cast<const float*>(data)[index];
    return static_cast<Sum>(static_cast<const double*>(data)[index]);
  }
};

/// Features are F32, F64 or BF16. This is the type in which they are added up.
template <class T>
using SumOf = std::conditional_t<std::is_same_v<T, double>, double, float>;

constexpr DType sum_type(DType dtype) { return dtype == DType::kF64 ? dtype : DType::kF32; }

template <class T>
TARE_HOST_DEVICE SumOf<T> to_sum(T value) {
  if constexpr (std::is_same_v<T, double>) {
    return value;
  } else {
    return widen(value);
  }
}

template <class T>
TARE_HOST_DEVICE T from_sum(SumOf<T> value) {
  if constexpr (std::is_same_v<T, double>) {
    return value;
  } else {
    return narrow<T>(value);
  }
}

/// The larger of the two, or a NaN if either is one.
template <class Sum>
TARE_HOST_DEVICE Sum larger(Sum a, Sum b) {
  return a > b || a != a ? a : b;  // NOLINT(misc-redundant-expression)
}

/// Calls `use` with a zero of the features' type.
template <class Use>
void with_feature_type(DType dtype, const Use& use) {
  if (dtype == DType::kBF16) return use(BFloat16{});
  if (dtype == DType::kF64) return use(double{});
  use(float{});
}

}  // namespace tare::csr
