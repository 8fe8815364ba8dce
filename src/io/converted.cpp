#include "io/converted.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "core/error.h"
#include "core/files/untrusted_text.h"
#include "io/safetensors.h"
#include "layouts/encodings.h"
#include "layouts/groups.h"

namespace tare {
namespace {

constexpr const char* kVersionKey = "tare.converted";
constexpr const char* kVersion = "1";
constexpr const char* kFormatKey = "tare.format";
constexpr std::string_view kMatrixKey = "tare.matrix.";
constexpr const char* kSharedSuffix = ".shared";

struct Description {
  const WeightFormat& format;
  int64_t columns;
};

/// From "int4 4096".
Description parse_description(std::string_view text) {
  const size_t space = std::min(text.find(' '), text.size());
  int64_t columns = 0;
  std::from_chars(text.data() + std::min(space + 1, text.size()), text.data() + text.size(),
                  columns);
  std::vector<std::string_view> known;
  for (const WeightFormat& format : weight_formats()) {
    if (format.encoding == nullptr) continue;
    if (columns >= 1 && columns <= kMaxMatrixSide &&
        text == fmt::format("{} {}", format.name, columns)) {
      return {format, columns};
    }
    known.push_back(format.name);
  }
  fail("it is described as {}; expected one of {}, and 1 to {} columns", quote(text),
       fmt::join(known, ", "), kMaxMatrixSide);
}

std::vector<uint8_t> take_shared(Checkpoint& checkpoint, const std::string& name, int64_t bytes) {
  if (bytes == 0) return {};
  const auto stored = checkpoint.tensors.extract(name + kSharedSuffix);
  if (!stored || stored.mapped().dtype != DType::kU8 || stored.mapped().bytes() != bytes) {
    fail("it needs a tensor {} of {} bytes of U8", quote(name + kSharedSuffix), bytes);
  }
  std::vector<uint8_t> shared(bytes);
  stored.mapped().read(0, std::as_writable_bytes(std::span(shared)));
  return shared;
}

void restore_matrix(Checkpoint& checkpoint, const std::string& name, std::string_view description,
                    const std::string& origin) {
  const auto [format, columns] = parse_description(description);
  const int group = group_bytes(format.bits);
  Encoding encoding =
      format.encoding(columns, take_shared(checkpoint, name, format.shared_bytes(columns)));
  if (!checkpoint.tensors.contains(name)) fail("the metadata describes it, but it is missing");
  TensorSource& matrix = checkpoint.tensors.at(name);
  if (matrix.dtype != DType::kU8 || matrix.shape.size() != 2 || matrix.shape[0] < 1 ||
      matrix.shape[0] > kMaxMatrixSide || matrix.shape[1] != encoding.row_bytes) {
    fail("it is {} {}; expected U8 with 1 to {} rows of {} bytes", name_of(matrix.dtype),
         matrix.shape, kMaxMatrixSide, encoding.row_bytes);
  }
  matrix.dtype = DType::kBF16;
  matrix.shape[1] = columns;
  matrix.encoding = std::move(encoding);
  matrix.read = [read = std::move(matrix.read), stride = group, name, origin](
                    int64_t offset, std::span<std::byte> into) {
    read(offset, into);
    for (int64_t at = round_up(offset, stride) - offset; at + 1 < std::ssize(into); at += stride) {
      if (!std::isfinite(widen(scale_in_group(reinterpret_cast<const uint8_t*>(&into[at]))))) {
        fail("{}: {} has a scale that is not finite", origin, quote(name));
      }
    }
  };
}

}  // namespace

ByteSource converted_file(std::string_view format, const std::vector<TensorSource>& tensors) {
  std::map<std::string, std::string> metadata = {{kVersionKey, kVersion},
                                                 {kFormatKey, std::string(format)}};
  std::vector<TensorSource> parts;
  for (const TensorSource& tensor : tensors) {
    const Encoding& encoding = tensor.encoding;
    if (encoding.is_plain()) {
      parts.push_back(tensor);
      continue;
    }
    metadata[std::string(kMatrixKey) + tensor.name] =
        fmt::format("{} {}", encoding.format, tensor.shape[1]);
    parts.push_back({tensor.name, DType::kU8, {tensor.shape[0], encoding.row_bytes}, tensor.read});
    if (encoding.shared.empty()) continue;
    parts.push_back(tensor_of(tensor.name + kSharedSuffix, encoding.shared));
  }
  return safetensors_file(std::move(parts), std::move(metadata));
}

void restore_converted(Checkpoint& checkpoint, const std::map<std::string, std::string>& metadata,
                       const std::string& origin) {
  const auto version = metadata.find(kVersionKey);
  if (version == metadata.end()) return;
  if (version->second != kVersion) {
    fail("{} is a converted model of version {}, but this release reads version {}: upgrade Tare",
         origin, quote(version->second), kVersion);
  }
  checkpoint.is_converted = true;
  for (const auto& [key, description] : metadata) {
    if (!key.starts_with(kMatrixKey)) continue;
    const std::string name = key.substr(kMatrixKey.size());
    try {
      restore_matrix(checkpoint, name, description, origin);
    } catch (const Error& error) {
      fail("{}: the matrix {} is malformed: {}", origin, quote(name), error.what());
    }
  }
}

}  // namespace tare
