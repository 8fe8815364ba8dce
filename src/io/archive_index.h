// What surrounds the chunks of an archive: preamble, chunks, index, trailer.
// docs/formats/archive.md specifies the bytes.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "codecs/archive/bytes.h"
#include "io/byte_source.h"
#include "io/safetensors.h"

namespace tare {

/// `x.safetensors` becomes `x.safetensors.tare`.
constexpr const char* kArchiveExtension = ".tare";
/// The magic bytes, and version 1.
constexpr std::string_view kArchivePreamble{"\x89TARE\r\n\x1a\1\0\0\0", 12};
/// The same for an archive of an opaque file, whose safetensors header only says how it was cut.
constexpr std::string_view kOpaqueArchivePreamble{"\x89TARZ\r\n\x1a\1\0\0\0", 12};

inline archive::ConstBytes bytes_of_text(std::string_view text) {
  return archive::bytes_in(std::as_bytes(std::span(text)));
}

/// Whether it begins as an archive does, or is named as one.
bool is_archive(const ByteSource& source);

/// The model from which an archive stores differences.
struct BaseRecord {
  static constexpr size_t kMaxNameBytes = 1024;

  std::string name;  ///< For people: it is never opened. Not empty.
  uint64_t fingerprint = 0;
};

struct ArchiveIndex {
  struct Chunk {
    int64_t position = 0;  ///< In the archive.
    uint32_t size = 0;
    uint64_t checksum = 0;
  };

  bool is_opaque = false;
  int64_t header_bytes = 0;  ///< Of the safetensors header's text.
  int64_t data_bytes = 0;
  std::optional<BaseRecord> base;
  bool beside_manifest = false;  ///< Whether it was written so. With a base, that is not stored.
  std::vector<Chunk> chunks;     ///< The header's, and then each tensor's.
};

/// Checks the preamble, trailer and index, and that the chunks fill the space between them.
ArchiveIndex read_archive_index(const ByteSource& archive);

/// The index and the trailer.
std::vector<std::byte> format_archive_index(const ArchiveIndex& index);

/// The bytes of a safetensors file that one chunk holds.
struct Cut {
  static constexpr int kHeader = -1;

  int tensor = kHeader;  ///< Its place among the header's entries.
  int size = 0;
  int64_t offset = 0;  ///< In the tensor, or in the header's text.
};

/// Where the bytes of a tensor's cut begin in the data.
int64_t position_of(const Cut& cut, const SafetensorsLayout& layout);

int64_t count_cuts(int64_t bytes);
std::vector<Cut> cut_into_chunks(int64_t header_bytes,
                                 std::span<const SafetensorsHeader::Entry> entries);

}  // namespace tare
