// A quantised matrix as a checkpoint spreads it over tensors, and its rows as Tare encodes them.
#pragma once

#include <memory>
#include <optional>

#include "core/tensor_source.h"

namespace tare {

/// The shapes of its tensors have been checked.
struct StoredMatrix {
  /// How an array [rows, n] of small integers lies in a tensor. Words fill from their lowest bits.
  enum class Packing : uint8_t {
    kRows,           ///< Row-major, with each row padded to whole elements of the tensor.
    kSignedRows,     ///< Row-major, in signed bytes.
    kRowWords,       ///< [n / k, rows] words, each of k neighbours in a row.
    kColumnWords,    ///< [rows / k, n] words, each of k neighbours in a column.
    kTransposed,     ///< [n, rows / k] words, likewise.
    kTransposedAwq,  ///< The same, with a word's even rows before its odd ones.
  };

  struct Packed {
    TensorSource tensor;
    Packing packing;
  };

  std::string label;  ///< Names the checkpoint and the matrix in messages.
  DType dtype = DType::kBF16;
  int64_t rows = 0;
  int64_t columns = 0;
  Encoding encoding = {};
  Packed codes = {};  ///< In kRows, kSignedRows, kRowWords or kTransposedAwq.
  /// [bands, groups], where a band is the rows that share their scales.
  TensorSource scales = {};
  int64_t band_rows = 1;
  bool scales_are_transposed = false;
  std::optional<Packed> zeros = {};  ///< For the same bands and groups.
  bool zeros_are_lowered = false;
};

/// Makes the sources of one checkpoint's matrices.
///
/// Rows cannot be read alone from a transposed tensor, so the threads that first ask for some turn
/// all of it together. That copy is dropped once every row has been read, or once each of those
/// threads has gone on to several other matrices.
class MatrixReaders {
 public:
  MatrixReaders();

  /// It has no name. It gives whole rows, and throws if one has a NaN or a scale that is not
  /// finite.
  [[nodiscard]] TensorSource source_of(StoredMatrix matrix) const;

 private:
  class Recent;
  std::shared_ptr<Recent> recent_;
};

}  // namespace tare
