#include "codecs/array/index.h"

#include <cmath>

#include "core/hash.h"

namespace tare::array {
namespace {

constexpr int64_t kTrailerBytes = 8;
constexpr int64_t kMaxIndexBytes = 1 << 28;  // Over 10 TB of values.
constexpr int64_t kMaxChunkBytes = int64_t{9} * kMaxTileValues;

void append_text(ByteVector& bytes, std::string_view text) {
  append_varint(bytes, text.size());
  bytes.insert(bytes.end(), text.begin(), text.end());
}

std::string take_text(FieldReader& in) {
  const ConstBytes text = in.take(take_varint(in, kMaxIndexBytes, "a name is too long"));
  return {text.begin(), text.end()};
}

Entry take_entry(FieldReader& in, int64_t offset) {
  Entry entry{.array = {.name = take_text(in)}, .tile = {1, 1, 1, 1}};
  Description& array = entry.array;
  const std::optional<DType> dtype = dtype_named(take_text(in));
  require(dtype && can_store(*dtype), "an array has an unknown type");
  array.dtype = dtype.value_or(DType::kU8);
  array.role = static_cast<Role>(take_varint(in, 2, "an array has an unknown role"));
  array.rank = static_cast<int>(take_varint(in, kAxes, "an array has too many axes"));
  int64_t values = 1;
  for (int axis = kAxes - array.rank; axis < kAxes; ++axis) {
    array.shape[axis] = take_varint(in, kMaxValues / values, "an array is too large");
    values *= std::max<int64_t>(array.shape[axis], 1);
    entry.tile[axis] = take_varint(in, kMaxTileValues / entry.tile.volume(), "a tile is too large");
    require(entry.tile[axis] > 0, "a tile is empty");
  }
  entry.bound = in.take<double>();
  entry.range = in.take<double>();
  entry.rungs = static_cast<int>(take_varint(in, kMaxRungs, "an array has too many rungs"));
  require(entry.rungs > 0, "an array has no rung");
  require(entry.bound >= 0 && entry.range >= 0 && std::isfinite(entry.bound_at(0)) &&
              std::isfinite(entry.range),
          "a bound or a range is impossible");
  entry.offsets = {offset};
  for (int64_t left = entry.tiling().count() * entry.rungs; left > 0; --left) {
    entry.offsets.push_back(offset += take_varint(in, kMaxChunkBytes, "a chunk is too large"));
  }
  return entry;
}

ByteVector read_bytes(const Source& source, int64_t offset, int64_t count) {
  ByteVector bytes(count);
  source.read(offset, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

void check_preamble(const Source& source) {
  const ByteVector bytes = read_bytes(source, 0, std::min(source.size, std::ssize(kPreamble)));
  const std::string start(bytes.begin(), bytes.end());
  if (start.empty() || !kMagic.starts_with(start.substr(0, kMagic.size()))) {
    fail("{} is not a Tare array, or its first bytes are damaged", source.name);
  }
  if (source.size < std::ssize(kPreamble) + kTrailerBytes) {
    fail("{} is truncated: it has {} bytes", source.name, source.size);
  }
  if (start != kPreamble) {
    const auto version = FieldReader(ConstBytes(bytes).subspan(kMagic.size())).take<uint32_t>();
    fail("{} is in version {} of the array format, and this Tare reads version 1: {}", source.name,
         version, version > 1 ? "it needs a newer Tare" : "it is damaged");
  }
}

}  // namespace

void append_varint(ByteVector& bytes, uint64_t value) {
  for (; value >= 128; value >>= 7) bytes.push_back(static_cast<uint8_t>(value | 128));
  bytes.push_back(static_cast<uint8_t>(value));
}

int64_t take_varint(FieldReader& in, int64_t most, const char* fault) {
  int64_t value = 0;
  for (int shift = 0;; shift += 7) {
    const int64_t byte = in.take<uint8_t>();
    require(shift < 56, "a number is too long");
    value |= byte % 128 << shift;
    require(value <= most, fault);
    if (byte < 128) return value;
  }
}

void seal(ByteVector& bytes) { append(bytes, checksum(bytes)); }

ConstBytes unseal(ConstBytes sealed, const char* fault) {
  require(sealed.size() >= kChecksumBytes, fault);
  const ConstBytes bytes = sealed.first(sealed.size() - kChecksumBytes);
  require(FieldReader(sealed.last(kChecksumBytes)).take<uint64_t>() == checksum(bytes), fault);
  return bytes;
}

double Entry::bound_at(int rung) const {
  double looser = bound;
  for (int i = rungs - 1; i > rung; --i) looser *= kRungRatio;
  return looser;
}

int64_t Entry::chunk(int64_t tile_index, int rung) const {
  const int64_t first = tile_index / kGroupTiles * kGroupTiles;
  const int64_t members = std::min<int64_t>(kGroupTiles, (std::ssize(offsets) - 1) / rungs - first);
  return first * rungs + rung * members + tile_index - first;
}

ByteVector format_index(std::span<const Entry> entries) {
  ByteVector bytes;
  for (const Entry& entry : entries) {
    const Description& array = entry.array;
    append_text(bytes, array.name);
    append_text(bytes, name_of(array.dtype));
    append_varint(bytes, static_cast<int>(array.role));
    append_varint(bytes, array.rank);
    for (int axis = kAxes - array.rank; axis < kAxes; ++axis) {
      append_varint(bytes, array.shape[axis]);
      append_varint(bytes, entry.tile[axis]);
    }
    append(bytes, entry.bound);
    append(bytes, entry.range);
    append_varint(bytes, entry.rungs);
    for (size_t i = 1; i < entry.offsets.size(); ++i) {
      append_varint(bytes, entry.offsets[i] - entry.offsets[i - 1]);
    }
  }
  seal(bytes);
  if (std::ssize(bytes) > kMaxIndexBytes) fail("the arrays are too large for one file's index");
  append<uint64_t>(bytes, bytes.size());
  return bytes;
}

std::vector<Entry> read_index(const Source& source) {
  check_preamble(source);
  const int64_t end = source.size - kTrailerBytes;
  const auto size = FieldReader(read_bytes(source, end, kTrailerBytes)).take<int64_t>();
  if (size < kChecksumBytes || size > std::min(kMaxIndexBytes, end - std::ssize(kPreamble))) {
    fail("{} is truncated, or its last bytes are damaged", source.name);
  }
  const ByteVector index = read_bytes(source, end - size, size);
  FieldReader in(unseal(index, "it is truncated, or its index fails its checksum"));
  std::vector<Entry> entries;
  int64_t offset = kPreamble.size();
  while (in.left() > 0) offset = entries.emplace_back(take_entry(in, offset)).offsets.back();
  require(!entries.empty(), "it has no array");
  require(offset == end - size, "its chunks do not end where its index begins");
  return entries;
}

}  // namespace tare::array
