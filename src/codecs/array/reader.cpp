// The public reader: a user's axes, regions and bounds, checked and put in the stored terms.
#include <fmt/ranges.h>

#include "codecs/array/stored_arrays.h"
#include "core/files/file.h"

namespace tare::array {
namespace {

constexpr int64_t kCacheBytes = 256 << 20;

Info info_of(const Entry& entry) {
  const Description& array = entry.array;
  const int64_t* end = std::end(array.shape.of);
  Info info{array.name, array.dtype, {end - array.rank, end}, entry.range};
  if (array.role == Role::kColumnMajor) std::ranges::reverse(info.shape);
  const int64_t tiles = entry.tiling().count();
  int64_t bytes = 0;
  for (int rung = 0; rung < entry.rungs; ++rung) {
    for (int64_t tile = 0; tile < tiles; ++tile) {
      const int64_t chunk = entry.chunk(tile, rung);
      bytes += entry.offsets[chunk + 1] - entry.offsets[chunk];
    }
    info.precisions.push_back({entry.bound_at(rung), bytes});
  }
  return info;
}

void check_region(const Info& info, const View& into, std::span<const int64_t> origin) {
  if (into.dtype != info.dtype) {
    fail("the array is of {}, and cannot be read as {}", name_of(info.dtype), name_of(into.dtype));
  }
  bool fits = into.shape.size() == info.shape.size() &&
              (origin.empty() || origin.size() == info.shape.size());
  for (size_t axis = 0; fits && axis < info.shape.size(); ++axis) {
    const int64_t first = origin.empty() ? 0 : origin[axis];
    fits = first >= 0 && first <= info.shape[axis] - into.shape[axis];
  }
  if (!fits) {
    fail("an array of shape [{}] has no region of shape [{}] from [{}]",
         fmt::join(info.shape, ", "), fmt::join(into.shape, ", "), fmt::join(origin, ", "));
  }
}

}  // namespace

struct Reader::State {
  explicit State(StoredArrays opened) : stored(std::move(opened)) {
    for (const Entry& entry : stored.entries()) {
      if (entry.array.role == Role::kFileHeader) continue;
      infos.push_back(info_of(entry));
      entries.push_back(&entry);
    }
  }

  std::mutex mutex;
  StoredArrays stored;
  std::vector<Info> infos;
  std::vector<const Entry*> entries;
};

Reader::Reader(std::span<const std::byte> bytes)
    : state_(std::make_unique<State>(StoredArrays(bytes))) {}
Reader::Reader(const std::filesystem::path& file) : Reader(file_source(file)) {}
Reader::Reader(Source source)
    : state_(std::make_unique<State>(StoredArrays(std::move(source), kCacheBytes))) {}
Reader::Reader(Reader&&) noexcept = default;
Reader& Reader::operator=(Reader&&) noexcept = default;
Reader::~Reader() = default;

const std::vector<Info>& Reader::arrays() const { return state_->infos; }

double Reader::read(int array, const View& into, std::span<const int64_t> origin,
                    const Options& options) {
  if (array < 0 || array >= std::ssize(arrays())) {
    fail("there is no array {}: there are {}", array, arrays().size());
  }
  Field field = field_of(into);
  check_region(arrays()[array], into, origin);
  const Entry& entry = *state_->entries[array];
  const int rung = state_->stored.rung_for(entry, options.bound);
  Extents corner{};
  std::ranges::copy_backward(origin, std::end(corner.of));
  if (entry.array.role == Role::kColumnMajor) {
    for (Extents* axes : {&corner, &field.shape, &field.strides}) {
      std::reverse(std::end(axes->of) - entry.array.rank, std::end(axes->of));
    }
  }
  Workers workers(into.device, options, field.bytes());
  const std::scoped_lock lock(state_->mutex);
  state_->stored.read(workers, entry, rung, corner, field);
  return entry.bound_at(rung);
}

int64_t Reader::bytes_read() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->stored.bytes_read();
}

bool is_array_file(const std::filesystem::path& file) {
  const InputFile input(file);
  return input.read_string(0, std::min(input.size(), std::ssize(kMagic))) == kMagic;
}

}  // namespace tare::array
