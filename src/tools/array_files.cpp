// Packs .npy and safetensors files as stored arrays, and unpacks them, a slab at a time.
#include "codecs/array/stored_arrays.h"
#include "codecs/array/writer.h"
#include "core/files/untrusted_text.h"
#include "io/npy.h"
#include "io/safetensors.h"
#include "tools/planned_output.h"

namespace tare::array {
namespace {

namespace fs = std::filesystem;

/// A file that is a header, and then each array's values in turn.
struct PlainFile {
  std::string start;
  std::vector<Description> arrays;
  bool is_big_endian = false;
};

/// Axes beyond the fourth from the end are joined to it.
Description describe_folded(std::string name, DType dtype, std::vector<int64_t> shape) {
  for (; shape.size() > kAxes; shape.erase(shape.begin())) {
    if (__builtin_mul_overflow(shape[0], shape[1], &shape[1])) fail("an array is too large");
  }
  Description array = describe({.dtype = dtype, .shape = std::move(shape)});
  array.name = std::move(name);
  return array;
}

PlainFile read_plain_file(const ByteSource& file) {
  if (is_npy(file)) {
    NpyLayout npy = read_npy_layout(file);
    if (npy.is_column_major) std::ranges::reverse(npy.shape);
    Description array = describe_folded("", npy.dtype, npy.shape);
    array.role = npy.is_column_major ? Role::kColumnMajor : Role::kRowMajor;
    return {npy.start, {array}, npy.is_big_endian};
  }
  const std::string start = file.read_string(0, std::min<int64_t>(file.size, 32));
  refuse_lfs_pointer(start, file.origin);
  if (start.size() <= SafetensorsLayout::kPrefixBytes ||
      start[SafetensorsLayout::kPrefixBytes] != '{') {
    fail("{} is neither a .npy file nor a safetensors file", file.origin);
  }
  const SafetensorsLayout layout = read_safetensors_layout(file);
  PlainFile plain{layout.start()};
  for (const auto& [name, dtype, shape, begin, end] : layout.header.entries) {
    plain.arrays.push_back(can_store(dtype) ? describe_folded(name, dtype, shape)
                                            : describe_folded(name, DType::kU8, {end - begin}));
  }
  return plain;
}

int64_t bytes_in_all(const Description& array) { return array.shape.volume() * array.width(); }

/// A box of an array that lies in a file from `offset` on, and room for its values.
class Slab {
 public:
  Field hold(const Description& array, int64_t offset, const Box& box) {
    const int64_t bytes = box.shape.volume() * array.width();
    if (room_.bytes() < bytes) room_ = allocate_host(bytes);
    whole_ = Field::packed(nullptr, array.width(), array.shape);
    offset_ = offset;
    box_ = box;
    return Field::packed(room_.as(), array.width(), box.shape);
  }

  /// Calls move(offset, bytes) for each part that is consecutive in the file.
  template <class Move>
  void for_each_run(const Move& move) const {
    Tiling runs = {box_.shape, {1, 1, 1, 1}};
    for (int axis = kAxes - 1; axis >= 0; --axis) {
      runs.tile[axis] = box_.shape[axis];
      if (box_.shape[axis] < whole_.shape[axis]) break;
    }
    const size_t bytes = runs.tile.volume() * whole_.width;
    for (int64_t run = 0, count = runs.count(); run < count; ++run) {
      const Extents inside = runs.box(run).origin;
      int64_t first = 0;
      for (int axis = 0; axis < kAxes; ++axis) {
        first += (box_.origin[axis] + inside[axis]) * whole_.strides[axis];
      }
      move(offset_ + first * whole_.width, std::span(room_.as() + run * bytes, bytes));
    }
  }

 private:
  Buffer room_;
  Field whole_{};
  int64_t offset_ = 0;
  Box box_{};
};

void reverse_bytes(std::span<std::byte> values, int width) {
  with_width(width, [&]<class Word>(Word) {
    for (auto at = values.begin(); at != values.end(); at += sizeof(Word)) {
      std::reverse(at, at + sizeof(Word));
    }
  });
}

Writer::Advance progress_of(const ArchiveOptions& options, int64_t total) {
  if (!options.base.empty()) fail("arrays are not stored as differences from a base");
  return [&options, total, done = int64_t{0}](int64_t bytes) mutable {
    if (options.on_progress) options.on_progress(done += bytes, total);
  };
}

/// Calls write(file) with the new file, which appears only if that returns.
template <class Write>
void write_beside(const fs::path& source, const fs::path& destination, bool force,
                  const Write& write) {
  const ArchivePlan plan{.source = source};
  PlannedOutput output(plan, destination, {}, force);
  OutputFile file(output.root(), permissions_of(source));
  write(file);
  file.finish();
  output.commit();
}

/// What `compress` made has no header of its own, and gets that of a .npy file.
std::string missing_header(const Description& first) {
  if (first.role == Role::kFileHeader) return "";
  const int64_t* end = std::end(first.shape.of);
  std::vector<int64_t> shape(end - first.rank, end);
  if (first.role == Role::kColumnMajor) std::ranges::reverse(shape);
  return format_npy_start(first.dtype, shape, first.role == Role::kColumnMajor);
}

/// Gives `sink` the values of every array in turn, from `offset` on.
ArchiveSummary decode_all(StoredArrays& stored, const Bound& bound, const ArchiveOptions& options,
                          int64_t offset, const ByteSink& sink) {
  int64_t total = 0;
  std::vector<int> rungs;
  for (const Entry& entry : stored.entries()) {
    if (__builtin_add_overflow(total, bytes_in_all(entry.array), &total)) fail("too many values");
    rungs.push_back(stored.rung_for(entry, bound));
  }
  const Writer::Advance advance = progress_of(options, total);
  Workers workers(Device::kCpu, {.threads = options.threads}, total);
  Slab slab;
  for (auto rung = rungs.begin(); const Entry& entry : stored.entries()) {
    const Tiling slabs = entry.tiling().slabs(workers.tiles_at_once(entry.array.width()));
    for (int64_t index = 0; index < slabs.count(); ++index) {
      const Box box = slabs.box(index);
      const Field values = slab.hold(entry.array, offset, box);
      stored.read(workers, entry, *rung, box.origin, values);
      slab.for_each_run(sink);
      advance(values.bytes());
    }
    offset += bytes_in_all(entry.array);
    ++rung;
  }
  return {.archives = 1, .unpacked_bytes = offset, .packed_bytes = stored.bytes_read()};
}

}  // namespace

ArchiveSummary pack(const fs::path& source, const fs::path& destination, const Options& options,
                    const ArchiveOptions& archive) {
  const bool is_lossy = absolute(options.bound, 0).has_value();
  if (is_folder(source)) {
    fail("{} is a folder, and a bound applies to one .npy or safetensors file", source.string());
  }
  const ByteSource file = file_bytes(source);
  PlainFile plain = read_plain_file(file);
  ArchiveSummary summary{.archives = 1, .unpacked_bytes = file.size};
  const auto exact = std::ranges::count(plain.arrays, false, &Description::is_float);
  if (is_lossy && exact > 0) {
    summary.notes.push_back(fmt::format("only F32 and F64 lose anything: {} of {} arrays are exact",
                                        exact, plain.arrays.size()));
  }
  if (plain.is_big_endian) summary.notes.emplace_back("the values will come back little-endian");

  Workers workers(Device::kCpu, {.threads = archive.threads}, file.size);
  const Writer::Advance advance = progress_of(archive, file.size);
  write_beside(source, destination, archive.force, [&](OutputFile& out) {
    Writer writer(
        workers, [&](ConstBytes bytes) { out.write(std::as_bytes(bytes)); }, advance);
    int64_t offset = std::ssize(plain.start);
    const Description header{"", DType::kU8, Role::kFileHeader, 1, {1, 1, 1, offset}};
    const Field text = Field::packed(plain.start.data(), 1, header.shape);
    writer.add(header, [&](const Box& box) { return text.part(box); }, {});
    Slab slab;
    for (const Description& array : plain.arrays) {
      const auto read = [&](const Box& box) {
        const Field values = slab.hold(array, offset, box);
        slab.for_each_run([&](int64_t at, std::span<std::byte> run) {
          file.read(at, run);
          if (plain.is_big_endian) reverse_bytes(run, array.width());
        });
        return values;
      };
      writer.add(array, read, options);
      offset += bytes_in_all(array);
    }
    summary.packed_bytes = writer.finish();
  });
  return summary;
}

ArchiveSummary unpack(const fs::path& source, const fs::path& destination, const Bound& bound,
                      const ArchiveOptions& archive) {
  StoredArrays stored(file_source(source), 0);
  const std::string header = missing_header(stored.entries()[0].array);
  ArchiveSummary summary;
  write_beside(source, destination, archive.force, [&](OutputFile& out) {
    out.write(std::as_bytes(std::span(header)));
    summary = decode_all(stored, bound, archive, std::ssize(header),
                         [&](int64_t offset, auto bytes) { out.write(offset, bytes); });
  });
  return summary;
}

ArchiveSummary verify(const fs::path& file, const ArchiveOptions& archive) {
  StoredArrays stored(file_source(file), 0);
  return decode_all(stored, {}, archive, 0, [](int64_t, auto) {});
}

}  // namespace tare::array
