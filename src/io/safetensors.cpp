#include "io/safetensors.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <memory>

#include "core/error.h"
#include "io/file.h"
#include "io/pieces.h"
#include "io/safetensors_header.h"
#include "io/untrusted_text.h"

namespace tare {
namespace {

static_assert(std::endian::native == std::endian::little, "Tensors are used as they are stored");

constexpr int64_t kPrefixBytes = sizeof(uint64_t);

int64_t read_header_size(const InputFile& file, const std::string& origin) {
  const std::string start = file.read_string(0, std::min<int64_t>(file.size(), 32));
  refuse_lfs_pointer(start, origin);
  if (file.size() < kPrefixBytes) fail("{} is truncated: it has {} bytes", origin, file.size());
  uint64_t size = 0;
  std::memcpy(&size, start.data(), sizeof size);
  if (size > SafetensorsHeader::kMaxBytes) {
    fail("{} is not a safetensors file: its header would have {} bytes, and the limit is {}",
         origin, size, SafetensorsHeader::kMaxBytes);
  }
  const auto bytes = static_cast<int64_t>(size);
  if (bytes > file.size() - kPrefixBytes)
    fail("{} is truncated: it ends inside its header", origin);
  return bytes;
}

}  // namespace

std::vector<TensorSource> open_safetensors(const std::filesystem::path& path) {
  const auto file = std::make_shared<const InputFile>(path);
  const int64_t header_bytes = read_header_size(*file, path.string());
  const int64_t data_start = kPrefixBytes + header_bytes;
  SafetensorsHeader header = parse_safetensors_header(file->read_string(kPrefixBytes, header_bytes),
                                                      file->size() - data_start, path.string());
  std::vector<TensorSource> tensors;
  tensors.reserve(header.entries.size());
  for (SafetensorsHeader::Entry& entry : header.entries) {
    const auto read = [file, start = data_start + entry.begin](int64_t offset,
                                                               std::span<std::byte> into) {
      file->read(start + offset, into);
    };
    tensors.push_back({std::move(entry.name), entry.dtype, std::move(entry.shape), read});
  }
  return tensors;
}

void write_safetensors(const std::filesystem::path& path, std::span<const TensorSource> tensors,
                       const std::map<std::string, std::string>& metadata) {
  SafetensorsHeader header{.metadata = metadata};
  int64_t offset = 0;
  for (const TensorSource& tensor : tensors) {
    const int64_t end = offset + tensor.bytes();
    header.entries.push_back({tensor.name, tensor.dtype, tensor.shape, offset, end});
    offset = end;
  }
  const std::string text = format_safetensors_header(header);
  const uint64_t size = text.size();

  StagedOutput staged(path);
  OutputFile file(staged.path());
  file.write(std::as_bytes(std::span(&size, 1)));
  file.write(std::as_bytes(std::span(text)));
  for (const TensorSource& tensor : tensors) {
    for (Pieces pieces(tensor); pieces.advance();) file.write(pieces.bytes());
  }
  file.finish();
  staged.commit();
}

}  // namespace tare
