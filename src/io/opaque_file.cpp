#include "io/opaque_file.h"

#include <algorithm>
#include <limits>
#include <string>

#include "codecs/archive/chunk.h"
#include "io/archive_index.h"
#include "io/gguf/header.h"
#include "io/torch_zip.h"

namespace tare {
namespace {

/// Up to 16 KiB, from places all over the member that are whole words from its start. It has no
/// stretch of zeros, which any type codes well and an optimiser's state is often full of.
std::string sample_of(const ByteSource& file, const ByteRange& member) {
  constexpr int64_t kPlaces = 8;
  const int64_t stride = (member.end - member.begin) / kPlaces / 4 * 4;
  std::string sample;
  for (int64_t place = 0; place < kPlaces; ++place) {
    const std::string part =
        file.read_string(member.begin + place * stride, std::min<int64_t>(stride, 2048));
    if (part.find_first_not_of('\0') != std::string::npos) sample += part;
  }
  return sample;
}

}  // namespace

std::optional<std::vector<ByteRange>> opaque_members(const ByteSource& file) {
  if (!gguf::has_magic(file)) return large_zip_members(file);
  std::vector<ByteRange> members;
  for (const auto& entry : gguf::read_header(file).entries) members.push_back(entry.bytes);
  return members;
}

SafetensorsHeader opaque_as_tensors(const ByteSource& file, const std::vector<ByteRange>& members) {
  archive::ChunkCoder coder;
  const archive::Scratch<archive::kMaxStoredBytes> coded;
  const auto likeliest_type = [&](const ByteRange& member) {
    const std::string sample = sample_of(file, member);
    DType best = DType::kU8;
    size_t to_beat = std::numeric_limits<size_t>::max();
    // A narrower type must win by more than chance.
    for (const DType dtype : {DType::kF32, DType::kBF16, DType::kF8E4M3, DType::kU8}) {
      if ((member.end - member.begin) % (bits_of(dtype) / 8) != 0) continue;
      if (sample.empty()) return dtype;
      const size_t size = coder.encode(bytes_of_text(sample), dtype, {}, coded.data());
      if (size + sample.size() / 512 + 8 >= to_beat) continue;
      best = dtype;
      to_beat = size;
    }
    return best;
  };

  SafetensorsHeader header;
  int64_t covered = 0;
  const auto cover_to = [&](int64_t end, DType dtype) {
    if (end == covered) return;
    const int64_t values = (end - covered) / (bits_of(dtype) / 8);
    header.entries.push_back(
        {std::to_string(header.entries.size()), dtype, {values}, covered, end});
    covered = end;
  };
  for (const ByteRange& member : members) {
    cover_to(member.begin, DType::kU8);
    cover_to(member.end, likeliest_type(member));
  }
  cover_to(file.size, DType::kU8);
  return header;
}

}  // namespace tare
