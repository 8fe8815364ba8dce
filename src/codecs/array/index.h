// What surrounds the chunks of stored arrays: preamble, chunks, index, trailer.
// docs/formats/array.md specifies the bytes.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "codecs/archive/bytes.h"
#include "codecs/array/field.h"
#include "tare/array.h"

namespace tare::array {

using archive::ConstBytes;
using archive::FieldReader;
using archive::Malformed;
using archive::require;
using ByteVector = std::vector<uint8_t>;

/// The magic bytes, and version 1.
constexpr std::string_view kPreamble{"\x89TARA\r\n\x1a\1\0\0\0", 12};
constexpr std::string_view kMagic = kPreamble.substr(0, 8);
constexpr int kChecksumBytes = 8;
constexpr int64_t kMaxValues = int64_t{1} << 48;
/// So many tiles keep the chunks of each rung together, which makes a loose read a few long ones.
constexpr int kGroupTiles = 64;

template <class T>
void append(ByteVector& bytes, T value) {
  const auto* first = reinterpret_cast<const uint8_t*>(&value);
  bytes.insert(bytes.end(), first, first + sizeof value);
}
void append_varint(ByteVector& bytes, uint64_t value);
int64_t take_varint(FieldReader& in, int64_t most, const char* fault);

/// Appends the checksum of the bytes.
void seal(ByteVector& bytes);
/// The bytes before the checksum.
ConstBytes unseal(ConstBytes sealed, const char* fault);

/// What an array was to the file that it came from.
enum class Role : uint8_t {
  kRowMajor,
  kColumnMajor,  ///< Its axes are stored in reverse.
  kFileHeader,   ///< The bytes before the file's first array.
};

struct Description {
  std::string name;
  DType dtype = DType::kF32;
  Role role = Role::kRowMajor;
  int rank = 0;
  Extents shape = {1, 1, 1, 1};  ///< The axes beyond the rank come first.

  [[nodiscard]] int width() const { return bits_of(dtype) / 8; }
  [[nodiscard]] bool is_float() const { return dtype == DType::kF32 || dtype == DType::kF64; }
};

/// Whether values of this type can be stored, which is whether each has bytes of its own.
inline bool can_store(DType dtype) { return bits_of(dtype) % 8 == 0; }

struct Entry {
  Description array;
  Extents tile;
  double bound = 0;
  double range = 0;
  int rungs = 1;
  /// Where each chunk begins in the file, and then where the last one ends.
  std::vector<int64_t> offsets;

  [[nodiscard]] Tiling tiling() const { return {array.shape, tile}; }
  [[nodiscard]] double bound_at(int rung) const;
  /// A chunk's place in `offsets`.
  [[nodiscard]] int64_t chunk(int64_t tile_index, int rung) const;
};

/// The index and the trailer.
ByteVector format_index(std::span<const Entry> entries);

/// Checks the preamble, trailer and index, and that the chunks fill the space between them.
std::vector<Entry> read_index(const Source& source);

}  // namespace tare::array
