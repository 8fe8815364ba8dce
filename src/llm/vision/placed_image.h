// An image, and its place among a sequence's tokens.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "tare/request.h"

namespace tare {

struct PlacedImage {
  int first = 0;  ///< The position of its first token. They go row by row.
  int rows = 0;
  int columns = 0;
  Token stand_in = 0;    ///< As in Vision.
  bool is_span = false;  ///< Whether its tokens see each other, so that no step may end among them.
  uint64_t serial = 0;   ///< Names its pixels, and is never used for others.
  std::shared_ptr<const Image> pixels = {};
  /// [token][Vision::parts][hidden], or empty until the engine's thread has run the tower.
  std::shared_ptr<std::vector<float>> features = {};

  [[nodiscard]] int end() const { return first + rows * columns; }
};

/// A sequence's images, in order.
using PlacedImages = std::span<const PlacedImage>;

/// Those that have a token from position `from` up to `to`.
inline PlacedImages images_between(PlacedImages images, int from, int to) {
  const auto begin = std::ranges::upper_bound(images, from, {}, &PlacedImage::end);
  return {begin, std::ranges::lower_bound(begin, images.end(), to, {}, &PlacedImage::first)};
}

}  // namespace tare
