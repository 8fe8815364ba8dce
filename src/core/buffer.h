// Memory on the host or on a device, and a view of it as rows.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

#include "core/numeric.h"

namespace tare {

class Buffer {
 public:
  using Release = std::function<void(void*)>;

  Buffer() = default;
  Buffer(void* data, int64_t bytes, Release release)
      : data_(data, std::move(release)), bytes_(bytes) {}

  template <class T = std::byte>
  [[nodiscard]] T* as() const {
    return static_cast<T*>(data_.get());
  }
  [[nodiscard]] int64_t bytes() const { return bytes_; }

 private:
  std::unique_ptr<void, Release> data_;
  int64_t bytes_ = 0;
};

/// Another framework's memory. It is aligned to 64 bytes, and not zeroed.
using Allocator = std::function<Buffer(int64_t bytes)>;

/// Zeroed host memory, aligned to a page, that is committed only as it is touched.
Buffer allocate_host(int64_t bytes);

/// Host memory as allocate_host gives it, in pieces that lie side by side, so that small ones get
/// huge pages too. Pieces may outlive the arena.
class HostArena {
 public:
  HostArena() = default;
  /// Hands on what `allocator` gives instead.
  explicit HostArena(Allocator allocator) : allocator_(std::move(allocator)) {}

  Buffer allocate(int64_t bytes);

 private:
  Allocator allocator_;
  std::shared_ptr<Buffer> chunk_;
  int64_t used_ = 0;
};

/// `count` rows of `width` elements, which begin `stride` elements apart.
struct Rows {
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
  [[nodiscard]] Rows slice(int first, int rows) const {
    return {advanced(first * stride), dtype, rows, width, stride};
  }

  /// `columns` columns, from column `first` on.
  [[nodiscard]] Rows slice_columns(int first, int columns) const {
    return {advanced(first), dtype, count, columns, stride};
  }

  [[nodiscard]] int64_t bytes() const { return count * stride * bytes_of(dtype); }

 private:
  [[nodiscard]] void* advanced(int64_t elements) const {
    return data == nullptr ? nullptr : static_cast<std::byte*>(data) + elements * bytes_of(dtype);
  }
};

}  // namespace tare
