// Going through a tensor in little memory.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

#include "core/tensor_source.h"

namespace tare {

/// Reads a tensor from start to end, in about a megabyte of whole rows at a time.
class Pieces {
 public:
  explicit Pieces(const TensorSource& tensor) : tensor_(tensor) {}

  /// Reads the next piece. False if there is none.
  bool advance() {
    offset_ += std::ssize(piece_);
    const int64_t left = tensor_.bytes() - offset_;
    if (left == 0) return false;
    const int64_t row_values = tensor_.shape.empty() ? 1 : tensor_.shape.back();
    const int64_t row_bytes = tensor_.encoding.is_plain()
                                  ? std::max<int64_t>(row_values * bits_of(tensor_.dtype) / 8, 1)
                                  : tensor_.encoding.row_bytes;
    piece_.resize(std::min(left, std::max<int64_t>(kPieceBytes / row_bytes, 1) * row_bytes));
    tensor_.read(offset_, piece_);
    return true;
  }

  [[nodiscard]] std::span<const std::byte> bytes() const { return piece_; }

 private:
  static constexpr int64_t kPieceBytes = 1 << 20;

  const TensorSource& tensor_;
  int64_t offset_ = 0;
  std::vector<std::byte> piece_;
};

}  // namespace tare
