#include "codecs/array/field.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <functional>
#include <utility>

namespace tare::array {
namespace {

/// Joins the last axis with those before it wherever both fields allow, so that rows are long.
void lengthen_rows(Field& from, Field& to) {
  constexpr int kLast = kAxes - 1;
  for (int axis = kLast - 1; axis >= 0; --axis) {
    const int64_t row = from.shape[kLast];
    if (row == 1) {
      for (Field* field : {&from, &to}) field->strides[kLast] = field->strides[axis];
    }
    const auto continues = [&](const Field& field) {
      return field.strides[axis] == row * field.strides[kLast];
    };
    if (from.shape[axis] > 1 && !(continues(from) && continues(to))) return;
    from.shape[kLast] *= std::exchange(from.shape[axis], 1);
  }
}

}  // namespace

Field Field::in_memory_order() const {
  std::array order = {0, 1, 2, 3};
  std::ranges::sort(order, std::greater(), [&](int axis) { return std::abs(strides[axis]); });
  Field sorted = *this;
  for (int axis = 0; axis < kAxes; ++axis) {
    sorted.shape[axis] = shape[order[axis]];
    sorted.strides[axis] = strides[order[axis]];
  }
  return sorted;
}

void copy_field(const Field& whole_from, const Field& whole_to) {
  Field from = whole_from;
  Field to = whole_to;
  lengthen_rows(from, to);
  const int64_t row = from.shape[3];
  with_width(from.width, [&]<class T>(T) {
    for (int64_t i = 0; i < from.shape[0]; ++i) {
      for (int64_t j = 0; j < from.shape[1]; ++j) {
        for (int64_t k = 0; k < from.shape[2]; ++k) {
          const std::byte* source = from.part({{i, j, k, 0}}).data;
          std::byte* target = to.part({{i, j, k, 0}}).data;
          if (from.strides[3] == 1 && to.strides[3] == 1) {
            std::memcpy(target, source, row * sizeof(T));
            continue;
          }
          for (int64_t at = 0; at < row * from.width; at += sizeof(T)) {
            std::memcpy(target + at * to.strides[3], source + at * from.strides[3], sizeof(T));
          }
        }
      }
    }
  });
}

Tiling Tiling::of(const Extents& shape) {
  constexpr int kTileValues = 131072;
  // Rows are longer than the other edges, and whole vectors, even once a pass has halved them.
  constexpr int kRowBias = 4;
  constexpr int64_t kRowMultiple = 16;
  // An edge of this multiple plus one ends in a known point, so its fine passes do not extrapolate.
  constexpr int64_t kEdgeMultiple = 8;
  Extents tile{};
  Extents parts = {1, 1, 1, 1};
  for (int axis = 0; axis < kAxes; ++axis) tile[axis] = std::max<int64_t>(shape[axis], 1);
  while (shape.volume() > 0 && tile.volume() > kTileValues) {
    int longest = static_cast<int>(std::max_element(tile.of, tile.of + 3) - tile.of);
    if (tile[3] > kRowBias * tile[longest]) longest = 3;
    parts[longest] += 1 + parts[longest] / 16;
    tile[longest] = ceil_div(shape[longest], parts[longest]);
    if (longest == 3) {
      tile[3] = std::min(round_up(tile[3], kRowMultiple), shape[3]);
    } else if (tile[longest] > kEdgeMultiple) {
      tile[longest] = std::min(round_up(tile[longest] - 1, kEdgeMultiple) + 1, shape[longest]);
    }
  }
  return {shape, shape.volume() > 0 ? tile : Extents{1, 1, 1, 1}};
}

Extents Tiling::counts() const {
  Extents counts{};
  for (int axis = 0; axis < kAxes; ++axis) counts[axis] = ceil_div(shape[axis], tile[axis]);
  return counts;
}

Box Tiling::box(int64_t index) const {
  const Extents along = counts();
  Box box = {{}, tile};
  for (int axis = kAxes - 1; axis >= 0; index /= along[axis--]) {
    box.origin[axis] = index % along[axis] * tile[axis];
  }
  return box.within(shape);
}

std::vector<Box> Tiling::boxes() const {
  std::vector<Box> all(count());
  for (int index = 0; index < std::ssize(all); ++index) all[index] = box(index);
  return all;
}

Tiling Tiling::slabs(int64_t tiles) const {
  const Extents along = counts();
  Tiling slabs = *this;
  for (int axis = kAxes - 1; axis >= 0; --axis) {
    const int64_t taken = std::max<int64_t>(std::min(tiles, along[axis]), 1);
    slabs.tile[axis] *= taken;
    tiles /= taken;
  }
  return slabs;
}

}  // namespace tare::array
