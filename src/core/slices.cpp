#include "core/slices.h"

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <numeric>
#include <utility>

#include "core/error.h"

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

TensorSource transposed(TensorSource source) {
  if (!source.encoding.is_plain()) fail("{} is quantised; expected BF16, F16 or F32", source.name);
  struct Whole {
    std::once_flag is_read;
    std::vector<std::byte> bytes;
  };
  TensorSource result{source.name, source.dtype, {source.shape.at(1), source.shape[0]}, {}};
  result.read = [source = std::move(source), whole = std::make_shared<Whole>()](
                    int64_t offset, std::span<std::byte> into) {
    std::call_once(whole->is_read, [&] {
      whole->bytes.resize(source.bytes());
      source.read(0, whole->bytes);
    });
    const int64_t size = bytes_of(source.dtype);
    for (int64_t at = 0; at < std::ssize(into); at += size) {
      const auto [column, row] = std::div((offset + at) / size, source.shape[0]);
      std::copy_n(&whole->bytes[(row * source.shape[1] + column) * size], size, &into[at]);
    }
  };
  return result;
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
