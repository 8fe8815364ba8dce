#include "codecs/array/stored_arrays.h"

#include "core/files/file.h"
#include "core/files/untrusted_text.h"

namespace tare::array {

template <class Work>
void StoredArrays::naming_faults(const Work& work) const {
  try {
    work();
  } catch (const Malformed& fault) {
    fail("{} is damaged: {}", source_.name, fault.what());
  }
}

StoredArrays::StoredArrays(std::span<const std::byte> bytes)
    : source_{"the data", std::ssize(bytes),
              [bytes](int64_t offset, std::span<std::byte> into) {
                std::ranges::copy(bytes.subspan(offset, into.size()), into.begin());
              }},
      memory_(archive::bytes_in(bytes)) {
  open();
}

StoredArrays::StoredArrays(Source source, int64_t cache_bytes)
    : source_(std::move(source)), cache_bytes_(cache_bytes) {
  open();
}

void StoredArrays::open() {
  naming_faults([&] { entries_ = read_index(source_); });
  bytes_read_ = source_.size - entries_.back().offsets.back() + std::ssize(kPreamble);
}

int StoredArrays::rung_for(const Entry& entry, const Bound& bound) const {
  const std::optional<double> wanted = absolute(bound, entry.range);
  if (!wanted) return entry.rungs - 1;
  for (int rung = 0; rung < entry.rungs; ++rung) {
    if (entry.bound_at(rung) * (1 - kBoundSlack) <= *wanted) return rung;
  }
  // A constant is kept exactly under any bound, and every relative bound on it is zero.
  if (entry.range == 0 && bound.abs_error.value_or(entry.bound) >= entry.bound) return 0;
  const std::string& name = entry.array.name;
  fail("{}{} was stored within {:g}, so it cannot be read within {:g}",
       name.empty() ? "" : quote(name) + " in ", source_.name, entry.bound, *wanted);
}

std::vector<ConstBytes> StoredArrays::fetch(const Entry& entry, int rung,
                                            std::span<const int64_t> tiles) {
  if (buffered_bytes_ > cache_bytes_) {
    fetched_.clear();
    buffers_.clear();
    buffered_bytes_ = 0;
  }
  using Extent = std::pair<int64_t, int64_t>;
  std::vector<Extent> wanted;
  std::vector<Extent> missing;
  for (const int64_t tile : tiles) {
    for (int i = 0; i <= rung; ++i) {
      const int64_t chunk = entry.chunk(tile, i);
      const auto [begin, end] = wanted.emplace_back(entry.offsets[chunk], entry.offsets[chunk + 1]);
      if (end > begin && !fetched_.contains(begin)) missing.emplace_back(begin, end);
    }
  }
  // Chunks that lie side by side are fetched together.
  std::ranges::sort(missing);
  for (auto first = missing.begin(); first != missing.end();) {
    auto last = first;
    while (last + 1 != missing.end() && last[1].first == last->second) ++last;
    const int64_t begin = first->first;
    const int64_t size = last->second - begin;
    const uint8_t* data = memory_.empty() ? nullptr : &memory_[begin];
    if (data == nullptr) {
      uint8_t* room = buffers_.emplace_back(std::make_unique_for_overwrite<uint8_t[]>(size)).get();
      buffered_bytes_ += size;
      source_.read(begin, std::as_writable_bytes(std::span(room, size)));
      data = room;
    }
    bytes_read_ += size;
    for (; first <= last; ++first) fetched_[first->first] = data + (first->first - begin);
  }
  std::vector<ConstBytes> chunks;
  chunks.reserve(wanted.size());
  for (const auto& [begin, end] : wanted) {
    chunks.emplace_back(end > begin ? fetched_[begin] : nullptr, end - begin);
  }
  return chunks;
}

void StoredArrays::read(Workers& workers, const Entry& entry, int rung, const Extents& origin,
                        const Field& into) {
  if (into.bytes() == 0) return;
  const Tiling tiling = entry.tiling();
  Extents first{};
  Tiling met = {.tile = {1, 1, 1, 1}};  // The tiles that the region meets.
  for (int axis = 0; axis < kAxes; ++axis) {
    first[axis] = origin[axis] / entry.tile[axis];
    met.shape[axis] = ceil_div(origin[axis] + into.shape[axis], entry.tile[axis]) - first[axis];
  }
  const Field numbers = Field::packed(nullptr, 1, tiling.counts());
  for (int64_t done = 0; done < met.count();) {
    std::vector<int64_t> indices(std::min(workers.tiles_at_once(into.width), met.count() - done));
    for (int64_t& index : indices) {
      const Extents place = met.box(done++).origin;
      for (int axis = 0; axis < kAxes; ++axis) {
        index += (first[axis] + place[axis]) * numbers.strides[axis];
      }
    }
    const std::vector<ConstBytes> chunks = fetch(entry, rung, indices);
    std::vector<StoredTile> tiles(indices.size());
    naming_faults([&] {
      workers.pool().run(static_cast<int>(tiles.size()), [&](int i, int worker) {
        const Box box = tiling.box(indices[i]).from(origin);
        const auto own = std::span(chunks).subspan(size_t{1} * i * (rung + 1), rung + 1);
        tiles[i] = parse_tile(entry, box.tile_shape(), own);
        tiles[i].box = box;
        if (tiles[i].plan.is_exact) workers.decode_exact(own[0], box, into, worker);
      });
      std::erase_if(tiles, [](const StoredTile& tile) { return tile.plan.is_exact; });
      require(tiles.empty() || kernels::decode_tiles(workers.device(), tiles, into),
              "a tile's streams do not fit it");
    });
  }
}

Source file_source(const std::filesystem::path& path) {
  const auto file = std::make_shared<const InputFile>(path);
  return {path.string(), file->size(),
          [file](int64_t offset, std::span<std::byte> into) { file->read(offset, into); }};
}

}  // namespace tare::array
