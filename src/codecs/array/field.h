// Strided arrays of four axes, and boxes in them.
#pragma once

#include <cstddef>
#include <vector>

#include "codecs/array/tile.h"

namespace tare::array {

struct Box {
  Extents origin;
  Extents shape;

  [[nodiscard]] TARE_HOST_DEVICE TileShape tile_shape() const {
    TileShape narrow{};
    for (int axis = 0; axis < kAxes; ++axis) narrow[axis] = static_cast<int>(shape[axis]);
    return narrow;
  }

  /// The same box, as seen from `corner`.
  [[nodiscard]] TARE_HOST_DEVICE Box from(const Extents& corner) const {
    Box moved = *this;
    for (int axis = 0; axis < kAxes; ++axis) moved.origin[axis] -= corner[axis];
    return moved;
  }

  /// Its part inside an array of this shape, which it must meet.
  [[nodiscard]] TARE_HOST_DEVICE Box within(const Extents& limits) const {
    Box part{};
    for (int axis = 0; axis < kAxes; ++axis) {
      const int64_t end = origin[axis] + shape[axis];
      part.origin[axis] = origin[axis] > 0 ? origin[axis] : 0;
      part.shape[axis] = (end < limits[axis] ? end : limits[axis]) - part.origin[axis];
    }
    return part;
  }
};

struct Field {
  std::byte* data;
  int width;  ///< Of a value, in bytes.
  Extents shape;
  Extents strides;  ///< In values. They may be zero or negative.

  /// With its values side by side, in row-major order.
  TARE_HOST_DEVICE static Field packed(void* data, int width, const Extents& shape) {
    return {static_cast<std::byte*>(data),
            width,
            shape,
            {shape.volume(1), shape.volume(2), shape.volume(3), 1}};
  }

  [[nodiscard]] TARE_HOST_DEVICE int64_t bytes() const { return shape.volume() * width; }

  /// The same values, with the axes in the order in which they lie in memory.
  [[nodiscard]] Field in_memory_order() const;

  [[nodiscard]] bool is_packed() const {
    for (int axis = 0; axis < kAxes; ++axis) {
      if (shape[axis] > 1 && strides[axis] != shape.volume(axis + 1)) return false;
    }
    return true;
  }

  [[nodiscard]] TARE_HOST_DEVICE Field part(const Box& box) const {
    int64_t offset = 0;
    for (int axis = 0; axis < kAxes; ++axis) offset += box.origin[axis] * strides[axis];
    return {data + offset * width, width, box.shape, strides};
  }
};

/// Calls work(T{}) with the unsigned integer of so many bytes.
template <class Work>
void with_width(int width, const Work& work) {
  if (width == 1) return work(uint8_t{});
  if (width == 2) return work(uint16_t{});
  if (width == 4) return work(uint32_t{});
  work(uint64_t{});
}

/// Calls work(T{}) with the floating-point type of so many bytes.
template <class Work>
auto with_float(int width, const Work& work) {
  return width == 4 ? work(float{}) : work(double{});
}

/// Between two fields of one shape, on the host.
void copy_field(const Field& from, const Field& to);

/// Cuts an array into tiles, which are numbered in row-major order.
struct Tiling {
  Extents shape;
  Extents tile;

  /// Tiles of even size that suit both the caches and the interpolation.
  static Tiling of(const Extents& shape);

  [[nodiscard]] Extents counts() const;
  [[nodiscard]] int64_t count() const { return counts().volume(); }
  [[nodiscard]] Box box(int64_t index) const;
  [[nodiscard]] std::vector<Box> boxes() const;
  /// Boxes of at most `tiles` consecutive tiles, which lie in few runs of a row-major file.
  [[nodiscard]] Tiling slabs(int64_t tiles) const;
};

}  // namespace tare::array
