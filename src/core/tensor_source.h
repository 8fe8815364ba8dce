// A tensor that is read piece by piece, from a file, a generator or memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "tare/dtype.h"

namespace tare {

struct TensorSource {
  /// Sources with equal names are taken to be one tensor, and are held once.
  std::string name;
  DType dtype = DType::kF32;
  std::vector<int64_t> shape;
  /// Fills `into` with the row-major bytes from `offset` on. Several threads may call it at once.
  /// Kernels ask for whole rows. It keeps alive whatever it reads from.
  std::function<void(int64_t offset, std::span<std::byte> into)> read;

  [[nodiscard]] int64_t elements() const;
  [[nodiscard]] int64_t bytes() const { return elements() * bits_of(dtype) / 8; }
};

/// A source over memory that the caller keeps alive.
TensorSource view_of(std::string name, DType dtype, std::vector<int64_t> shape,
                     std::span<const std::byte> data);

/// The rows of each matrix in turn. All have one type and width.
TensorSource stack_rows(std::vector<TensorSource> parts);

/// Row i of `even` becomes row 2i, and row i of `odd` row 2i + 1. Both have one type and shape.
TensorSource interleave_rows(TensorSource even, TensorSource odd);

/// Every element of an F32, F16 or BF16 tensor.
std::vector<float> read_floats(const TensorSource& source);

constexpr int64_t kMaxMatrixSide = 1 << 24;

/// Throws unless the tensor is F32, F16 or BF16.
void require_computable(const TensorSource& source);

/// Throws unless it is also a matrix with sides from 1 to kMaxMatrixSide.
void require_matrix(const TensorSource& source);

}  // namespace tare
