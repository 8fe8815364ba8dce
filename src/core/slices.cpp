#include "core/slices.h"

#include <memory>
#include <numeric>
#include <utility>

namespace tare {

TensorSource slice_rows(TensorSource source, int64_t first, int64_t count, std::string name) {
  TensorSource slice{
      std::move(name), source.dtype, {count, source.shape.at(1)}, {}, source.encoding};
  std::vector<int> rows(source.updates.empty() ? 0 : count);
  std::iota(rows.begin(), rows.end(), first);
  slice.updates = select_updates(source, rows);
  const int64_t skipped = source.bytes() / source.shape[0] * first;
  slice.read = [source = std::make_shared<const TensorSource>(std::move(source)), skipped](
                   int64_t offset, std::span<std::byte> into) {
    source->read(skipped + offset, into);
  };
  return slice;
}

TensorSource flatten(TensorSource source) {
  const int64_t columns = source.shape.back();
  source.shape.pop_back();
  source.shape = {source.elements(), columns};
  return source;
}

std::vector<TensorSource> unstack(const TensorSource& source) {
  const int64_t rows = source.shape.at(1);
  std::vector<TensorSource> parts;
  parts.reserve(source.shape[0]);
  for (int64_t i = 0; i < source.shape[0]; ++i) {
    parts.push_back(slice_rows(flatten(source), i * rows, rows, part_name(source.name, i)));
  }
  return parts;
}

}  // namespace tare
