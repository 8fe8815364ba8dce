// Writes arrays a slab at a time, so that neither they nor their bytes need fit in memory.
#pragma once

#include <deque>

#include "codecs/array/workers.h"

namespace tare::array {

class Writer {
 public:
  /// Takes the stored bytes in order.
  using Sink = std::function<void(ConstBytes)>;
  /// Gives a box of the values, on the workers' device. It need only last until the next call.
  using Values = std::function<Field(const Box&)>;
  /// Hears of the bytes of values done since the last call. It may throw.
  using Advance = std::function<void(int64_t bytes)>;

  Writer(
      Workers& workers, Sink sink, Advance advance = [](int64_t) {});

  /// Of the options, the bound and the fill value apply. Floats are gone through at least twice.
  void add(const Description& array, const Values& values, const Options& options);
  /// Returns the size of all that was written.
  int64_t finish();

 private:
  Range survey(const Tiling& slabs, const Values& values, Specials& specials);
  void encode(const Entry& entry, const Goal& goal, const Field& slab);
  void write_group(Entry& entry);

  Workers& workers_;
  Sink sink_;
  Advance advance_;
  int64_t written_;
  std::vector<Entry> entries_;
  std::deque<TileChunks> waiting_;
};

std::vector<std::byte> compress(Workers& workers, const View& values, const Options& options);

}  // namespace tare::array
