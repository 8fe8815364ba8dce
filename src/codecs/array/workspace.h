// The memory in which one thread of the CPU works on one tile at a time.
#pragma once

#include "codecs/array/blocks.h"
#include "core/buffer.h"

namespace tare::array {

constexpr int kPadding = 64;  ///< Values that may be touched on either side of any part.

/// Each thread keeps its memory for its next call, since touching new pages takes as long as
/// decoding a megabyte. So a thread may use only one workspace at a time.
inline std::byte* thread_memory(int64_t bytes) {
  thread_local Buffer memory;
  if (memory.bytes() < bytes) memory = allocate_host(bytes);
  return memory.as();
}

template <class T>
class Workspace {
 public:
  /// For tiles of at most so many values and layers.
  Workspace(int64_t values, int layers)
      : values_(static_cast<int>(round_up(values, 1024)) + 3 * kPadding),  // In other cache sets.
        layers_(layers) {
    const int64_t floats = kPadding + int64_t{values_} * (kTileParts + 2 * layers);
    const int64_t bytes = int64_t{values_} * (layers + 3) + (layers + 1) * kStreams * capacity();
    T* start = reinterpret_cast<T*>(thread_memory(floats * sizeof(T) + bytes));
    tile_ = start + kPadding;
    mask_ = reinterpret_cast<uint8_t*>(start + floats);
  }

  /// With room behind it for ever coarser copies.
  [[nodiscard]] T* tile() const { return tile_; }
  [[nodiscard]] T* grid(int layer, int side) const {
    return tile() + values_ * (kTileParts + 2 * layer + side);
  }
  /// For each value, 0 or the number of its special.
  [[nodiscard]] uint8_t* mask() const { return mask_; }
  [[nodiscard]] uint8_t* classes() const { return mask() + values_; }
  [[nodiscard]] uint8_t* symbols(int set) const { return mask() + values_ * (2 + set); }
  [[nodiscard]] uint8_t* streams(int set) const {
    return symbols(layers_ + 1) + set * kStreams * capacity();
  }
  [[nodiscard]] int capacity() const { return stream_capacity(values_); }

 private:
  // A pass keeps at most two thirds of the points. The rest is for the copies' padding.
  static constexpr int kTileParts = 5;

  int values_;
  int layers_;
  T* tile_;
  uint8_t* mask_;
};

}  // namespace tare::array
