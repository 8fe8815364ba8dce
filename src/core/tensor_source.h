// A tensor that is read piece by piece, from a file, a generator or memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tare/dtype.h"

namespace tare {

/// How the rows of a matrix are written. layouts/groups.h describes those of converted models, and
/// layouts/scaled/format.h those that were quantised elsewhere.
struct Encoding {
  /// What only the scaled formats have.
  struct Scaling {
    int group_columns = 0;  ///< So many share a scale. A multiple of 32.
    DType scale_type = DType::kF32;
    bool has_zeros = false;
    /// If not empty, code i of a row stands for column order[i].
    std::vector<int32_t> order = {};

    auto operator<=>(const Scaling&) const = default;
  };

  std::string_view format = {};      ///< The name of its WeightFormat. A plain matrix has none.
  int64_t row_bytes = 0;             ///< Unless it is plain.
  std::vector<uint8_t> shared = {};  ///< What all rows have in common.
  Scaling scaling = {};

  auto operator<=>(const Encoding&) const = default;
  [[nodiscard]] bool is_plain() const { return format.empty(); }
  [[nodiscard]] bool is_scaled() const { return scaling.group_columns > 0; }
};

struct TensorSource;

/// What one adapter adds to some rows of a matrix: `scale` * up * down.
struct LowRankUpdate {
  int adapter = 0;
  float scale = 1;
  std::shared_ptr<const TensorSource> down;  ///< [rank, columns]
  std::shared_ptr<const TensorSource> up;    ///< [rows, rank]
  /// Row i of `up` belongs to row first + i * step of the matrix.
  int first = 0;
  int step = 1;
};

struct TensorSource {
  /// Sources with equal names are taken to be one tensor, and are held once.
  std::string name;
  DType dtype = DType::kF32;
  std::vector<int64_t> shape;
  /// Fills `into` with the row-major bytes from `offset` on. Several threads may call it at once.
  /// Kernels ask for whole rows. It keeps alive whatever it reads from.
  std::function<void(int64_t offset, std::span<std::byte> into)> read;
  /// An encoded matrix has the shape of the weights that it stands for. Its type is that in which a
  /// GPU multiplies by it: BF16, or for scaled integers F16 too.
  Encoding encoding = {};
  /// Whether -0 may be held as +0, which changes no product. The sparse layout needs that.
  bool zeros_are_alike = false;
  /// They are no part of what `read` gives, and follow its rows when those are rearranged.
  std::vector<LowRankUpdate> updates = {};

  [[nodiscard]] int64_t elements() const;
  /// As many as `read` can give.
  [[nodiscard]] int64_t bytes() const {
    return encoding.is_plain() ? elements() * bits_of(dtype) / 8 : shape[0] * encoding.row_bytes;
  }
};

/// A source over memory that the caller keeps alive.
TensorSource view_of(std::string name, DType dtype, std::vector<int64_t> shape,
                     std::span<const std::byte> data);

/// A vector of bytes, which it keeps alive.
TensorSource tensor_of(std::string name, std::vector<uint8_t> bytes);

/// The rows of each matrix in turn. Throws unless all have one type, encoding and width.
TensorSource stack_rows(std::vector<TensorSource> parts);

/// The matrix whose row i is row `rows[i]` of `source`. It reads neighbouring rows together.
TensorSource select_rows(TensorSource source, std::vector<int> rows, std::string name);

/// The updates of such a matrix. Each one's rows must stay evenly spaced.
std::vector<LowRankUpdate> select_updates(const TensorSource& source, std::span<const int> rows);

/// An F32 or F16 tensor, rounded to BF16 as it is read. An encoded one keeps its weights.
TensorSource as_bf16(TensorSource source);

/// Every element of an F32, F16 or BF16 tensor.
std::vector<float> read_floats(const TensorSource& source);

constexpr int64_t kMaxMatrixSide = 1 << 24;

/// Throws unless the tensor is F32, F16 or BF16.
void require_computable(const TensorSource& source);

/// Throws unless it is also a matrix with sides from 1 to kMaxMatrixSide.
void require_matrix(const TensorSource& source);

}  // namespace tare
