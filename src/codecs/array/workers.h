// The device on which an array's values lie, and the host's threads, which handle its bytes.
#pragma once

#include <mutex>
#include <optional>

#include "codecs/array/chunks.h"

namespace tare::array {

class Workers {
 public:
  /// Starts no more threads than so many bytes of values can use.
  Workers(Device where, const Options& options, int64_t bytes);
  /// On one thread, and on a device that outlives it.
  explicit Workers(dev::Device& device);

  [[nodiscard]] dev::Device& device() { return gpu_ != nullptr ? *gpu_ : host_; }
  [[nodiscard]] ThreadPool& pool() { return host_.pool; }
  /// Enough to keep the device busy, and few enough to bound the memory.
  [[nodiscard]] int64_t tiles_at_once(int width) const;

  // These two are for the pool's threads. `values` are on the device.
  TileChunks encode_exact(const Entry& entry, const Field& values, int worker);
  void decode_exact(ConstBytes chunk, const Box& box, const Field& values, int worker);

 private:
  struct Room {
    archive::ChunkCoder coder;
    archive::Scratch<sizeof(double) * kMaxTileValues> values;
  };

  Room& room_of(int worker);
  /// One thread at a time may use a GPU.
  std::unique_lock<std::mutex> take_turn();

  dev::Cpu host_;
  std::unique_ptr<dev::Device> opened_;
  dev::Device* gpu_ = nullptr;
  std::mutex gpu_mutex_;
  std::vector<std::optional<Room>> rooms_;
};

/// Throws unless the view can be stored.
Description describe(const View& view);
Field field_of(const View& view);

/// The absolute bound for values of this range, if one is given. Throws if it is no bound.
std::optional<double> absolute(const Bound& bound, double range);

}  // namespace tare::array
