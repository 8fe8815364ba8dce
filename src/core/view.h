// The views of two axes and more, which kernels take.
#pragma once

#include "core/numeric.h"
#include "tare/view.h"

namespace tare {

/// The input of a matmul has rows whose stride is a multiple of this, and zeros past their width.
constexpr int kRowAlignment = 64;

/// `count` views of one axis fewer, which begin `stride` elements apart. The last axis of every
/// view is contiguous. A stride of zero repeats.
template <int Rank>
struct View {
  View<Rank - 1> first;
  int count = 0;
  int64_t stride = 0;

  [[nodiscard]] TARE_HOST_DEVICE View<Rank - 1> operator[](int index) const {
    return first.moved(index * stride);
  }
  [[nodiscard]] TARE_HOST_DEVICE View moved(int64_t elements) const {
    return {first.moved(elements), count, stride};
  }
};

/// `count` rows of `width` elements, which begin `stride` elements apart.
template <>
struct View<2> {
  void* data = nullptr;
  DType dtype = DType::kF32;
  int count = 0;
  int width = 0;
  int64_t stride = 0;

  template <class T = float>
  [[nodiscard]] TARE_HOST_DEVICE T* row(int index) const {
    return static_cast<T*>(data) + index * stride;
  }

  /// `rows` rows, from row `first` on.
  [[nodiscard]] View slice(int first, int rows) const {
    return {advanced(first * stride), dtype, rows, width, stride};
  }

  /// `columns` columns, from column `first` on.
  [[nodiscard]] View slice_columns(int first, int columns) const {
    return {advanced(first), dtype, count, columns, stride};
  }

  [[nodiscard]] int64_t bytes() const { return count * stride * bytes_of(dtype); }

  /// A view of the same shape that begins so many elements later.
  [[nodiscard]] TARE_HOST_DEVICE View moved(int64_t elements) const {
    return {advanced(elements), dtype, count, width, stride};
  }

 private:
  [[nodiscard]] TARE_HOST_DEVICE void* advanced(int64_t elements) const {
    return data == nullptr ? nullptr : static_cast<std::byte*>(data) + elements * bytes_of(dtype);
  }
};

using Rows = View<2>;

}  // namespace tare
