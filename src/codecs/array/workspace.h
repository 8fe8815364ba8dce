// The memory in which one thread of the CPU works on one tile at a time.
#pragma once

#include <memory>

#include "codecs/array/blocks.h"

namespace tare::array {

constexpr int kPadding = 64;  ///< Values that may be touched on either side of any part.

/// From the heap, which a small call finds still mapped. Most of it is never touched.
template <class T>
class Workspace {
 public:
  /// For tiles of at most so many values and layers.
  Workspace(int values, int layers)
      : values_(round_up(values, 1024) + 3 * kPadding),  // Parts differ in their sets of the cache.
        layers_(layers),
        numbers_(allocate<T>(size_t{1} * values_ * (kTileParts + 2 * layers))),
        bytes_(allocate<uint8_t>(size_t{1} * values_ * (layers + 3) +
                                 size_t{1} * (layers + 1) * kStreams * capacity())) {}

  /// With room behind it for ever coarser copies.
  [[nodiscard]] T* tile() const { return aligned(numbers_.get()); }
  [[nodiscard]] T* grid(int layer, int side) const {
    return tile() + values_ * (kTileParts + 2 * layer + side);
  }
  /// For each value, 0 or the number of its special.
  [[nodiscard]] uint8_t* mask() const { return aligned(bytes_.get()); }
  [[nodiscard]] uint8_t* classes() const { return mask() + values_; }
  [[nodiscard]] uint8_t* symbols(int set) const { return mask() + values_ * (2 + set); }
  [[nodiscard]] uint8_t* streams(int set) const {
    return symbols(layers_ + 1) + set * kStreams * capacity();
  }
  [[nodiscard]] int capacity() const { return stream_capacity(values_); }

 private:
  // A pass keeps at most two thirds of the points. The rest is for the copies' padding.
  static constexpr int kTileParts = 5;

  template <class U>
  static std::unique_ptr<U[]> allocate(size_t count) {
    return std::make_unique_for_overwrite<U[]>(count + kPadding);
  }
  template <class U>
  static U* aligned(U* start) {
    return start + -reinterpret_cast<uintptr_t>(start) % 64 / sizeof(U);
  }

  int values_;
  int layers_;
  std::unique_ptr<T[]> numbers_;
  std::unique_ptr<uint8_t[]> bytes_;
};

}  // namespace tare::array
