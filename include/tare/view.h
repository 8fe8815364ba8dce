// A view of a tensor of any type, in host or device memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "tare/dtype.h"

namespace tare {

template <int Rank>
struct View;

/// `count` consecutive elements.
template <>
struct View<1> {
  void* data = nullptr;
  DType dtype = DType::kF32;
  std::int64_t count = 0;

  [[nodiscard]] std::int64_t bytes() const { return count * bits_of(dtype) / 8; }
  /// `length` elements, from element `first` on.
  [[nodiscard]] View slice(std::int64_t first, std::int64_t length) const {
    if (data == nullptr) return {nullptr, dtype, length};
    return {static_cast<std::byte*>(data) + first * bits_of(dtype) / 8, dtype, length};
  }
};

}  // namespace tare
