// Stored arrays, from which any box is decoded at any rung.
#pragma once

#include <unordered_map>

#include "codecs/array/workers.h"

namespace tare::array {

class StoredArrays {
 public:
  /// The bytes must outlive it.
  explicit StoredArrays(std::span<const std::byte> bytes);
  /// Keeps about so many of the bytes that it fetches.
  StoredArrays(Source source, int64_t cache_bytes);

  [[nodiscard]] const std::vector<Entry>& entries() const { return entries_; }
  [[nodiscard]] int64_t bytes_read() const { return bytes_read_; }

  /// The loosest that meets the bound. Throws if none does.
  [[nodiscard]] int rung_for(const Entry& entry, const Bound& bound) const;

  /// Fills `into`, on the workers' device, with the values from `origin` on.
  void read(Workers& workers, const Entry& entry, int rung, const Extents& origin,
            const Field& into);

 private:
  /// Turns a fault into an error that names the source.
  template <class Work>
  void naming_faults(const Work& work) const;
  void open();
  /// The chunks up to that rung, tile after tile. They last until the next call.
  std::vector<ConstBytes> fetch(const Entry& entry, int rung, std::span<const int64_t> tiles);

  Source source_;
  ConstBytes memory_;  // All of the source, if it lies there.
  int64_t cache_bytes_ = 0;
  std::vector<Entry> entries_;
  int64_t bytes_read_ = 0;
  std::unordered_map<int64_t, const uint8_t*> fetched_;  // By offset.
  std::vector<std::unique_ptr<uint8_t[]>> buffers_;
  int64_t buffered_bytes_ = 0;
};

Source file_source(const std::filesystem::path& path);

}  // namespace tare::array
