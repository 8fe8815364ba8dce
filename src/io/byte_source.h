// The bytes of a file, whether it is on a disk or in memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <vector>

namespace tare {

struct ByteRange {
  int64_t begin = 0;
  int64_t end = 0;
};

struct ByteSource {
  std::string origin;  ///< Names it in messages.
  int64_t size = 0;
  /// The `room.size()` bytes from `offset` on: where they already lie, or else read into `room`.
  /// Several threads may call it at once.
  std::function<std::span<const std::byte>(int64_t offset, std::span<std::byte> room)> view;

  void read(int64_t offset, std::span<std::byte> into) const;
  [[nodiscard]] std::string read_string(int64_t offset, int64_t bytes) const;
};

/// It keeps the file open.
ByteSource file_bytes(const std::filesystem::path& path);

/// The parts in turn, which the caller keeps alive.
ByteSource memory_bytes(std::string origin, std::vector<std::span<const std::byte>> parts);

/// Takes bytes for any position. Several threads may call it at once.
using ByteSink = std::function<void(int64_t offset, std::span<const std::byte> bytes)>;

}  // namespace tare
