#include "io/safetensors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <memory>

#include "core/error.h"
#include "core/files/file.h"
#include "core/files/untrusted_text.h"
#include "io/pieces.h"

namespace tare {
namespace {

/// A file's bytes before the data.
std::string start_for(std::span<const TensorSource> tensors,
                      std::map<std::string, std::string> metadata) {
  SafetensorsHeader header{.metadata = std::move(metadata)};
  int64_t offset = 0;
  for (const TensorSource& tensor : tensors) {
    const int64_t end = offset + tensor.bytes();
    header.entries.push_back({tensor.name, tensor.dtype, tensor.shape, offset, end});
    offset = end;
  }
  return SafetensorsLayout{.text = format_safetensors_header(header)}.start();
}

}  // namespace
namespace {

static_assert(std::endian::native == std::endian::little, "Tensors are used as they are stored");

constexpr int64_t kPrefixBytes = SafetensorsLayout::kPrefixBytes;

int64_t read_header_size(const ByteSource& file) {
  const std::string& origin = file.origin;
  const std::string start = file.read_string(0, std::min<int64_t>(file.size, 32));
  refuse_lfs_pointer(start, origin);
  if (file.size < kPrefixBytes) fail("{} is truncated: it has {} bytes", origin, file.size);
  uint64_t size = 0;
  std::memcpy(&size, start.data(), sizeof size);
  if (size > SafetensorsHeader::kMaxBytes) {
    fail("{} is not a safetensors file: its header would have {} bytes, and the limit is {}",
         origin, size, SafetensorsHeader::kMaxBytes);
  }
  const auto bytes = static_cast<int64_t>(size);
  if (bytes > file.size - kPrefixBytes) fail("{} is truncated: it ends inside its header", origin);
  return bytes;
}

}  // namespace

std::string SafetensorsLayout::start() const {
  const auto prefix = std::bit_cast<std::array<char, kPrefixBytes>>(uint64_t{text.size()});
  return std::string(prefix.begin(), prefix.end()) + text;
}

SafetensorsLayout read_safetensors_layout(const ByteSource& file) {
  SafetensorsLayout layout{.text = file.read_string(kPrefixBytes, read_header_size(file))};
  layout.header =
      parse_safetensors_header(layout.text, file.size - layout.data_start(), file.origin);
  return layout;
}

std::vector<TensorSource> tensors_of(ByteSource file, const SafetensorsLayout& layout) {
  const auto shared = std::make_shared<const ByteSource>(std::move(file));
  std::vector<TensorSource> tensors;
  tensors.reserve(layout.header.entries.size());
  for (const SafetensorsHeader::Entry& entry : layout.header.entries) {
    const auto read = [shared, start = layout.data_start() + entry.begin](
                          int64_t offset, std::span<std::byte> into) {
      shared->read(start + offset, into);
    };
    tensors.push_back({entry.name, entry.dtype, entry.shape, read});
  }
  return tensors;
}

ByteSource safetensors_file(std::vector<TensorSource> tensors,
                            std::map<std::string, std::string> metadata) {
  const std::string start = start_for(tensors, std::move(metadata));
  tensors.insert(tensors.begin(), tensor_of("", {start.begin(), start.end()}));
  std::vector<int64_t> starts = {0};
  for (const TensorSource& part : tensors) starts.push_back(starts.back() + part.bytes());
  ByteSource file{"the weights", starts.back()};
  file.view = [parts = std::move(tensors), starts = std::move(starts)](int64_t offset,
                                                                       std::span<std::byte> room) {
    for (std::span left = room; !left.empty();) {
      const auto part = std::ranges::upper_bound(starts, offset) - starts.begin() - 1;
      const int64_t size = std::min(starts.at(part + 1) - offset, std::ssize(left));
      parts[part].read(offset - starts[part], left.first(size));
      left = left.subspan(size);
      offset += size;
    }
    return std::span<const std::byte>(room);
  };
  return file;
}

void write_safetensors(const std::filesystem::path& path, std::span<const TensorSource> tensors,
                       const std::map<std::string, std::string>& metadata) {
  const std::string start = start_for(tensors, metadata);
  StagedOutput staged(path);
  OutputFile file(staged.path());
  file.write(std::as_bytes(std::span(start)));
  for (const TensorSource& tensor : tensors) {
    for (Pieces pieces(tensor); pieces.advance();) file.write(pieces.bytes());
  }
  file.finish();
  staged.commit();
}

}  // namespace tare
