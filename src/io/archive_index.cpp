#include "io/archive_index.h"

#include "codecs/archive/chunk.h"
#include "core/files/untrusted_text.h"
#include "core/hash.h"
#include "core/numeric.h"

namespace tare {
namespace {

using archive::bytes_in;
using archive::ConstBytes;
using archive::FieldReader;
using archive::require;

constexpr std::string_view kMagic = kArchivePreamble.substr(0, 8);
constexpr std::string_view kOpaqueMagic = kOpaqueArchivePreamble.substr(0, 8);
constexpr int64_t kPreambleBytes = kArchivePreamble.size();
constexpr int64_t kFixedBytes = 26;  // Of the index, without the base's name and the entries.
constexpr int64_t kEntryBytes = 12;
constexpr int64_t kTrailerBytes = 24;
constexpr int64_t kMaxIndexBytes = 1 << 28;  // Over 5 TB of tensors.

/// Returns whether it is that of an opaque file's archive.
bool check_preamble(const ByteSource& source) {
  const std::string start = source.read_string(0, std::min<int64_t>(source.size, 32));
  refuse_lfs_pointer(start, source.origin);
  const bool is_opaque = start.starts_with(kOpaqueMagic);
  if (!is_opaque && !kMagic.starts_with(start.substr(0, kMagic.size()))) {
    fail("{} is not a Tare archive, or its first bytes are damaged", source.origin);
  }
  if (source.size >= kPreambleBytes &&
      !start.starts_with(is_opaque ? kOpaqueArchivePreamble : kArchivePreamble)) {
    const auto version = FieldReader(bytes_of_text(start).subspan(kMagic.size())).take<uint32_t>();
    fail("{} is in version {} of the archive format, and this Tare reads version 1: {}",
         source.origin, version, version > 1 ? "it needs a newer Tare" : "it is damaged");
  }
  if (source.size < kPreambleBytes + kFixedBytes + kTrailerBytes) {
    fail("{} is truncated: it has {} bytes", source.origin, source.size);
  }
  return is_opaque;
}

std::string read_index_bytes(const ByteSource& source) {
  const int64_t index_end = source.size - kTrailerBytes;
  const std::string trailer = source.read_string(index_end, kTrailerBytes);
  FieldReader fields(bytes_of_text(trailer));
  const auto size = fields.take<int64_t>();
  const auto checksum = fields.take<uint64_t>();
  if (fields.take<uint64_t>() != tare::checksum(bytes_of_text(trailer).first(16))) {
    fail("{} is truncated, or its last bytes are damaged", source.origin);
  }
  require(size >= kFixedBytes && size <= std::min(kMaxIndexBytes, index_end - kPreambleBytes),
          "its index has an impossible size");
  std::string bytes = source.read_string(index_end - size, size);
  require(tare::checksum(bytes_of_text(bytes)) == checksum, "its index fails its checksum");
  return bytes;
}

ArchiveIndex parse_index(FieldReader fields, int64_t chunks_end) {
  ArchiveIndex index{.header_bytes = fields.take<int64_t>(), .data_bytes = fields.take<int64_t>()};
  const auto fingerprint = fields.take<uint64_t>();
  const ConstBytes name = fields.take(fields.take<uint16_t>());
  require(name.size() <= BaseRecord::kMaxNameBytes, "the name of its base is too long");
  if (!name.empty()) index.base = {{name.begin(), name.end()}, fingerprint};
  index.beside_manifest = name.empty() && fingerprint == 1;

  index.chunks.reserve(fields.left() / kEntryBytes);
  int64_t position = kPreambleBytes;
  while (fields.left() > 0) {
    index.chunks.push_back({position, fields.take<uint32_t>(), fields.take<uint64_t>()});
    require(index.chunks.back().size <= archive::kMaxStoredBytes, "a chunk is too large");
    position += index.chunks.back().size;
  }
  require(position == chunks_end, "its chunks do not end where its index begins");
  const auto most = static_cast<int64_t>(index.chunks.size() * archive::kChunkBytes);
  require(index.header_bytes > 0 &&
              index.header_bytes <= std::min(most, SafetensorsHeader::kMaxBytes) &&
              index.data_bytes >= 0 && index.data_bytes <= most,
          "it claims sizes that it cannot hold");
  return index;
}

}  // namespace

bool is_archive(const ByteSource& source) {
  const std::string start = source.read_string(0, std::min(source.size, std::ssize(kMagic)));
  return source.origin.ends_with(kArchiveExtension) || start == kMagic || start == kOpaqueMagic;
}

ArchiveIndex read_archive_index(const ByteSource& archive) {
  const bool is_opaque = check_preamble(archive);
  try {
    const std::string bytes = read_index_bytes(archive);
    ArchiveIndex index = parse_index(FieldReader(bytes_of_text(bytes)),
                                     archive.size - kTrailerBytes - std::ssize(bytes));
    require(!is_opaque || !index.base, "a zip or GGUF file cannot have a base");
    index.is_opaque = is_opaque;
    return index;
  } catch (const archive::Malformed& fault) {
    fail("{} is damaged: {}", archive.origin, fault.what());
  }
}

std::vector<std::byte> format_archive_index(const ArchiveIndex& index) {
  const BaseRecord base =
      index.base.value_or(BaseRecord{.fingerprint = index.beside_manifest ? 1U : 0U});
  const int64_t size = kFixedBytes + std::ssize(base.name) + kEntryBytes * std::ssize(index.chunks);
  if (size > kMaxIndexBytes) {
    fail("{} is too much for one archive", describe_bytes(index.data_bytes));
  }
  std::vector<std::byte> bytes(size + kTrailerBytes);
  const archive::Bytes all = bytes_in(std::span(bytes));
  archive::FieldWriter fields{all.data()};
  fields.put(index.header_bytes);
  fields.put(index.data_bytes);
  fields.put(base.fingerprint);
  fields.put<uint16_t>(base.name.size());
  fields.put_bytes(bytes_of_text(base.name));
  for (const ArchiveIndex::Chunk& chunk : index.chunks) {
    fields.put(chunk.size);
    fields.put(chunk.checksum);
  }
  fields.put(size);
  fields.put(tare::checksum(all.first(size)));
  fields.put(tare::checksum(all.subspan(size, 16)));
  return bytes;
}

int64_t position_of(const Cut& cut, const SafetensorsLayout& layout) {
  return layout.header.entries[cut.tensor].begin + cut.offset;
}

int64_t count_cuts(int64_t bytes) { return ceil_div(bytes, int64_t{archive::kChunkBytes}); }

std::vector<Cut> cut_into_chunks(int64_t header_bytes,
                                 std::span<const SafetensorsHeader::Entry> entries) {
  constexpr int64_t kSize = archive::kChunkBytes;
  std::vector<Cut> cuts;
  const auto add = [&](int tensor, int64_t bytes) {
    for (int64_t offset = 0; offset < bytes; offset += kSize) {
      cuts.push_back({tensor, static_cast<int>(std::min(kSize, bytes - offset)), offset});
    }
  };
  add(Cut::kHeader, header_bytes);
  for (int i = 0; i < std::ssize(entries); ++i) add(i, entries[i].end - entries[i].begin);
  return cuts;
}

}  // namespace tare
