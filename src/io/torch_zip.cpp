// The fields are those of PKWARE's APPNOTE.TXT.
#include "io/torch_zip.h"

#include <algorithm>
#include <limits>
#include <string>

#include "io/archive_index.h"

namespace tare {
namespace {

using archive::FieldReader;

constexpr std::string_view kLocalSignature = "PK\3\4";
constexpr std::string_view kEndSignature = "PK\5\6";
constexpr std::string_view kZip64LocatorSignature = "PK\6\7";
constexpr uint32_t kCentralSignature = 0x02014b50;
constexpr uint32_t kInZip64Field = std::numeric_limits<uint32_t>::max();
constexpr int64_t kLeastMemberBytes = 1024;
constexpr size_t kMostMembers = 400'000;  // With the gaps, they fit a safetensors header.

std::string zip_part(const ByteSource& file, uint64_t offset, uint64_t bytes) {
  constexpr uint64_t kMostBytes = 1 << 28;
  const auto size = static_cast<uint64_t>(file.size);
  archive::require(offset <= size && bytes <= std::min(size - offset, kMostBytes),
                   "a part lies outside the file");
  return file.read_string(static_cast<int64_t>(offset), static_cast<int64_t>(bytes));
}

template <class T>
T field_at(std::string_view record, size_t offset) {
  FieldReader fields(bytes_of_text(record));
  fields.take(offset);
  return fields.take<T>();
}

std::string central_directory(const ByteSource& file) {
  constexpr size_t kLocatorBytes = 20;
  constexpr int64_t kMostTailBytes = kLocatorBytes + 22 + 65535;
  const int64_t tail_bytes = std::min(file.size, kMostTailBytes);
  const std::string tail = file.read_string(file.size - tail_bytes, tail_bytes);
  const size_t end = tail.rfind(kEndSignature);
  archive::require(end != std::string::npos && end >= kLocatorBytes, "it has no end record");
  const std::string_view locator = std::string_view(tail).substr(end - kLocatorBytes);
  if (!locator.starts_with(kZip64LocatorSignature)) {
    return zip_part(file, field_at<uint32_t>(tail, end + 16), field_at<uint32_t>(tail, end + 12));
  }
  const std::string end64 = zip_part(file, field_at<uint64_t>(locator, 8), 56);
  return zip_part(file, field_at<uint64_t>(end64, 48), field_at<uint64_t>(end64, 40));
}

/// Of an entry's extra fields, the one with the numbers that did not fit 32 bits.
FieldReader zip64_numbers(FieldReader extra) {
  while (extra.left() >= 4) {
    const auto tag = extra.take<uint16_t>();
    const FieldReader field(extra.take(extra.take<uint16_t>()));
    if (tag == 1) return field;
  }
  return FieldReader({});
}

/// Takes one entry of the central directory. Nothing if its member is compressed or small.
std::optional<ByteRange> take_member(FieldReader& directory, const ByteSource& file) {
  constexpr uint64_t kLocalBytes = 30;
  const archive::ConstBytes fixed = directory.take(46);
  const std::string entry(fixed.begin(), fixed.end());
  archive::require(field_at<uint32_t>(entry, 0) == kCentralSignature, "an entry is damaged");
  directory.take(field_at<uint16_t>(entry, 28));  // The name.
  FieldReader wide = zip64_numbers(FieldReader(directory.take(field_at<uint16_t>(entry, 30))));
  directory.take(field_at<uint16_t>(entry, 32));  // The comment.
  const auto number_at = [&](size_t offset) -> uint64_t {
    const auto number = field_at<uint32_t>(entry, offset);
    return number == kInZip64Field ? wide.take<uint64_t>() : number;
  };
  number_at(24);  // The uncompressed size comes first among the wide numbers.
  const uint64_t size = number_at(20);
  const uint64_t offset = number_at(42);
  const bool is_stored = field_at<uint16_t>(entry, 10) == 0;
  if (!is_stored || size < kLeastMemberBytes) return std::nullopt;

  const std::string local = zip_part(file, offset, kLocalBytes);
  const uint64_t begin =
      offset + kLocalBytes + field_at<uint16_t>(local, 26) + field_at<uint16_t>(local, 28);
  const auto file_size = static_cast<uint64_t>(file.size);
  archive::require(size <= file_size && begin <= file_size - size, "a member is cut short");
  return ByteRange{static_cast<int64_t>(begin), static_cast<int64_t>(begin + size)};
}

}  // namespace

std::optional<std::vector<ByteRange>> large_zip_members(const ByteSource& file) {
  std::vector<ByteRange> found;
  try {
    if (zip_part(file, 0, kLocalSignature.size()) != kLocalSignature) return std::nullopt;
    const std::string directory = central_directory(file);
    for (FieldReader entries(bytes_of_text(directory));
         entries.left() > 0 && found.size() < kMostMembers;) {
      if (const auto member = take_member(entries, file)) found.push_back(*member);
    }
  } catch (const archive::Malformed&) {
    return std::nullopt;
  }
  std::ranges::stable_sort(found, {}, &ByteRange::begin);
  std::vector<ByteRange> members;
  for (const ByteRange& member : found) {
    if (members.empty() || member.begin >= members.back().end) members.push_back(member);
  }
  return members;
}

}  // namespace tare
