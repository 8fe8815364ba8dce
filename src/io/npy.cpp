#include "io/npy.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>

#include "core/error.h"
#include "core/files/untrusted_text.h"
#include "core/numeric.h"

namespace tare {
namespace {

constexpr std::string_view kNpyMagic = "\x93NUMPY";
constexpr int64_t kMaxNpyHeaderBytes = 1 << 16;

using NpyType = std::pair<std::string_view, DType>;
constexpr auto kNpyTypes = std::to_array<NpyType>({
    {"f2", DType::kF16},
    {"f4", DType::kF32},
    {"f8", DType::kF64},
    {"c8", DType::kC64},
    {"i1", DType::kI8},
    {"i2", DType::kI16},
    {"i4", DType::kI32},
    {"i8", DType::kI64},
    {"u1", DType::kU8},
    {"u2", DType::kU16},
    {"u4", DType::kU32},
    {"u8", DType::kU64},
    {"b1", DType::kBool},
});

std::string_view without_leading(std::string_view text, std::string_view letters) {
  return text.substr(std::min(text.find_first_not_of(letters), text.size()));
}

/// The header is a Python dictionary. This is the rest of it, from a key's value on.
std::string_view value_of(std::string_view key, std::string_view header, std::string_view origin) {
  const size_t at = header.find(key);
  if (at == std::string_view::npos) fail("{} is damaged: its header has no {}", origin, key);
  return without_leading(header.substr(at + key.size()), "'\": ");
}

std::vector<int64_t> parse_npy_shape(std::string_view text, std::string_view origin) {
  std::vector<int64_t> shape;
  while (!(text = without_leading(text, "(, L")).starts_with(')')) {
    int64_t& length = shape.emplace_back();
    const auto [next, error] = std::from_chars(text.data(), text.data() + text.size(), length);
    if (error != std::errc() || length < 0) fail("{} is damaged: its shape is not one", origin);
    text.remove_prefix(next - text.data());
  }
  return shape;
}

std::string read_npy_start(const ByteSource& file) {
  constexpr int kSizeAt = 8;
  if (file.size < kSizeAt + 4) fail("{} is truncated: it has {} bytes", file.origin, file.size);
  const std::string preamble = file.read_string(0, kSizeAt + 4);
  const int version = static_cast<uint8_t>(preamble[kNpyMagic.size()]);
  if (version < 1 || version > 3) {
    fail("{} is in version {} of NumPy's format; expected 1 to 3", file.origin, version);
  }
  const int size_bytes = version == 1 ? 2 : 4;
  int64_t size = 0;
  std::memcpy(&size, &preamble[kSizeAt], size_bytes);
  if (size > kMaxNpyHeaderBytes) {
    fail("{} has a header of {} bytes, and the limit is {}", file.origin, size, kMaxNpyHeaderBytes);
  }
  size += kSizeAt + size_bytes;
  if (size > file.size) fail("{} is truncated: it ends inside its header", file.origin);
  return file.read_string(0, size);
}

}  // namespace

bool is_npy(const ByteSource& file) {
  return file.read_string(0, std::min(file.size, std::ssize(kNpyMagic))) == kNpyMagic;
}

NpyLayout read_npy_layout(const ByteSource& file) {
  NpyLayout layout{.start = read_npy_start(file)};
  std::string_view type = value_of("descr", layout.start, file.origin);
  if (type.starts_with('[')) fail("{} holds records; expected plain numbers", file.origin);
  type = type.substr(0, type.find_first_of("'\""));
  const auto* known = std::ranges::find(kNpyTypes, without_leading(type, "<>|="), &NpyType::first);
  if (known == kNpyTypes.end() || type == ">c8") {
    fail("{} holds values of the type {}; expected floats, integers or booleans", file.origin,
         quote(type));
  }
  layout.dtype = known->second;
  layout.is_big_endian = type.starts_with('>');
  if (layout.is_big_endian) layout.start[type.data() - layout.start.data()] = '<';
  layout.is_column_major = value_of("fortran_order", layout.start, file.origin).starts_with("True");
  layout.shape = parse_npy_shape(value_of("shape", layout.start, file.origin), file.origin);

  const int64_t found = file.size - std::ssize(layout.start);
  int64_t bytes = bits_of(layout.dtype) / 8;
  for (const int64_t length : layout.shape) {
    if (__builtin_mul_overflow(bytes, length, &bytes))
      fail("{} has an impossible shape", file.origin);
  }
  if (bytes != found) {
    fail("{} {}: its array takes {} bytes, and {} follow the header", file.origin,
         found < bytes ? "is truncated" : "has spare bytes", bytes, found);
  }
  return layout;
}

std::string format_npy_start(DType dtype, std::span<const int64_t> shape, bool is_column_major) {
  const auto* known = std::ranges::find(kNpyTypes, dtype, &NpyType::second);
  if (known == kNpyTypes.end()) fail("a .npy file cannot hold {}", name_of(dtype));
  const std::string header =
      fmt::format("{{'descr': '{}{}', 'fortran_order': {}, 'shape': ({}{}), }}",
                  bits_of(dtype) == 8 ? '|' : '<', known->first, is_column_major ? "True" : "False",
                  fmt::join(shape, ", "), shape.size() == 1 ? "," : "");
  // With four axes at most, the size fits a byte. The data begin at a multiple of 64.
  constexpr size_t kPreambleBytes = 10;
  const size_t size = round_up(kPreambleBytes + header.size() + 1, 64) - kPreambleBytes;
  const std::string version_and_size = {1, 0, static_cast<char>(size), 0};
  return fmt::format("{}{}{:{}}\n", kNpyMagic, version_and_size, header, size - 1);
}

}  // namespace tare
