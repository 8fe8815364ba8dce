#include "io/gguf/file.h"

#include <nlohmann/json.hpp>
#include <regex>

#include "core/error.h"
#include "core/files/file.h"
#include "core/files/untrusted_text.h"
#include "io/archive_reader.h"
#include "io/model_files.h"
#include "tare/gguf.h"

namespace tare {
namespace gguf {
namespace {

namespace fs = std::filesystem;

constexpr int kMaxParts = 1000;

ByteSource plain_bytes(const fs::path& path) {
  ByteSource file = file_bytes(path);
  if (!is_archive(file)) return file;
  const auto reader = std::make_shared<const ArchiveReader>(file);
  return reader->is_opaque() ? opaque_bytes(reader) : file;
}

void require_part(const Config& metadata, int index, int count) {
  if (std::max(metadata.find_integer("split.count", {0, kMaxParts}).value_or(1), 1) != count) {
    metadata.refuse("split.count", "the parts' names must end in that, as in -00001-of-00003.gguf");
  }
  if (metadata.find_integer("split.no", {0, kMaxParts}).value_or(0) != index) {
    metadata.refuse("split.no", fmt::format("by its name it is {}", index));
  }
}

}  // namespace

std::vector<fs::path> parts_of(const fs::path& path) {
  static const std::regex ending(R"(-\d{5}-of-(\d{5})\.gguf(\.tare)?$)");
  const std::string name = path.filename();
  std::smatch match;
  if (!std::regex_search(name, match, ending)) return {path};
  const int count = std::stoi(match[1]);
  if (count < 1 || count > kMaxParts) {
    fail("{} is one of {} parts, but there may be 1 to {}", path.string(), count, kMaxParts);
  }
  std::vector<fs::path> parts;
  for (int i = 1; i <= count; ++i) {
    const std::string part = fmt::format("{}-{:05}-of-{:05}.gguf", match.prefix().str(), i, count);
    parts.push_back(plain_or_packed(path.parent_path() / part));
  }
  return parts;
}

File::File(const ByteSource& part, const Header& header) : metadata(header.metadata, part.origin) {
  add(part, header);
}

void File::add(const ByteSource& part, const Header& header) {
  for (const Header::Entry& entry : header.entries) {
    if (!tensors.emplace(entry.name, tensor_at(part, entry)).second) {
      fail("{} has {}, and so has an earlier part", part.origin, quote(entry.name));
    }
    shapes[entry.name] = entry.shape;
  }
}

File open(const fs::path& path) {
  const std::vector<fs::path> parts = parts_of(path);
  std::optional<File> file;
  for (int index = 0; const fs::path& name : parts) {
    const ByteSource part = plain_bytes(name);
    const Header header = read_header(part);
    require_part({header.metadata, part.origin}, index++, static_cast<int>(parts.size()));
    if (file) {
      file->add(part, header);
    } else {
      file.emplace(part, header);
    }
  }
  const char* total_key = "split.tensors.count";
  if (const std::string total = std::to_string(file->tensors.size());
      file->metadata.has(total_key) && !file->metadata.equals(total_key, total)) {
    file->metadata.refuse(total_key, fmt::format("the parts have {} tensors", total));
  }
  return *std::move(file);
}

}  // namespace gguf

bool is_gguf(const std::filesystem::path& path) {
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path, ignored)) return false;
  return names_gguf(path) || gguf::has_magic(gguf::plain_bytes(path));
}

std::string gguf_metadata(const std::filesystem::path& path, std::string_view prefix) {
  const gguf::Header header = gguf::read_header(gguf::plain_bytes(gguf::parts_of(path).front()));
  nlohmann::json wanted = nlohmann::json::object();
  for (const auto& item : header.metadata->items()) {
    if (item.key().starts_with(prefix)) wanted[item.key().substr(prefix.size())] = item.value();
  }
  return wanted.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace tare
