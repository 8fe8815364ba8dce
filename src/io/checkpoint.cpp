#include "io/checkpoint.h"

#include <algorithm>
#include <set>

#include "core/error.h"
#include "core/files/file.h"
#include "core/files/untrusted_text.h"
#include "io/archive_reader.h"
#include "io/config.h"
#include "io/converted.h"
#include "io/gguf/file.h"
#include "io/safetensors.h"
#include "tare/gguf.h"

namespace tare {
namespace {

namespace fs = std::filesystem;

constexpr const char* kIndex = "model.safetensors.index.json";
constexpr const char* kSingleFile = "model.safetensors";
constexpr int64_t kMaxShardIndexBytes = 100'000'000;

/// The names of the tensors in each shard.
using Shards = std::map<std::string, std::vector<std::string>>;

bool is_other_format(const fs::path& file) {
  const fs::path extension = file.extension();
  return extension == ".bin" || extension == ".pt" || extension == ".pth" || extension == ".ckpt" ||
         extension == ".gguf";
}

[[noreturn]] void refuse_other_format(const fs::path& file) {
  if (file.extension() == ".gguf") {
    fail("{} is GGUF: give the file itself, not its folder", file.string());
  }
  fail("{} is a pickle, which can run code and is never opened: convert it to safetensors",
       file.string());
}

Shards read_index(const fs::path& file) {
  const Config index = Config::read(file, kMaxShardIndexBytes);
  const Config weight_map = index.child("weight_map");
  if (weight_map.empty()) index.refuse("weight_map", "it must list the tensors");
  Shards shards;
  for (std::string& name : weight_map.keys()) {
    const std::string shard = weight_map.text(name);
    if (!stays_inside_folder(shard)) weight_map.refuse(name, "shards must lie inside the folder");
    shards[shard].push_back(std::move(name));
  }
  return shards;
}

/// The archives of one checkpoint share their base and their working memory.
class FileOpener {
 public:
  explicit FileOpener(const fs::path& base)
      : base_(base.empty() ? nullptr : std::make_shared<Base>(base)) {}

  Checkpoint operator()(const fs::path& path) const {
    const ByteSource file = file_bytes(path);
    if (!is_archive(file)) {
      const SafetensorsLayout layout = read_safetensors_layout(file);
      return gather(tensors_of(file, layout), layout.header, file.origin);
    }
    const auto reader = std::make_shared<const ArchiveReader>(file, base_);
    reader->require_base();
    return gather(tensors_of(reader, workspaces_), reader->header(), file.origin);
  }

 private:
  static Checkpoint gather(std::vector<TensorSource> tensors, const SafetensorsHeader& header,
                           const std::string& origin) {
    Checkpoint checkpoint;
    for (TensorSource& tensor : tensors) {
      TensorSource& entry = checkpoint.tensors[tensor.name];
      entry = std::move(tensor);
    }
    restore_converted(checkpoint, header.metadata, origin);
    return checkpoint;
  }

  std::shared_ptr<Base> base_;
  std::shared_ptr<Workspaces> workspaces_ = std::make_shared<Workspaces>();
};

/// Empty if the folder has no index, or one that no longer applies.
Shards listed_shards(const fs::path& folder) {
  if (!is_present(folder / kIndex)) return {};
  Shards shards = read_index(folder / kIndex);
  // Saving one file over a sharded model removes the shards, and leaves their index.
  const auto has = [&](const std::string& name) {
    return is_present(plain_or_packed(folder / name));
  };
  const bool applies =
      !has(kSingleFile) || std::ranges::any_of(shards, has, &Shards::value_type::first);
  return applies ? shards : Shards();
}

Checkpoint open_shards(const fs::path& folder, const Shards& shards, const FileOpener& open_file) {
  Checkpoint checkpoint;
  for (const auto& [shard, names] : shards) {
    Checkpoint part = open_file(plain_or_packed(folder / shard));
    checkpoint.is_converted |= part.is_converted;
    for (const std::string& name : names) {
      if (!checkpoint.tensors.insert(part.tensors.extract(name)).inserted) {
        fail("{} lacks {}, which {} places there", (folder / shard).string(), quote(name), kIndex);
      }
    }
  }
  const fs::path single_file = plain_or_packed(folder / kSingleFile);
  if (is_present(single_file) && !shards.contains(kSingleFile)) {
    checkpoint.notes.push_back(
        fmt::format("{} is not used, since {} lists other files", single_file.string(), kIndex));
  }
  return checkpoint;
}

fs::path only_weight_file(const fs::path& folder) {
  std::set<fs::path> safetensors;
  std::set<fs::path> others;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; entry != end; entry.increment(error)) {
    fs::path file = entry->path();
    if (file.extension() == kArchiveExtension) file.replace_extension();
    if (file.filename().string().starts_with('.')) continue;
    if (file.extension() == ".safetensors") safetensors.insert(file);
    if (is_other_format(file)) others.insert(file);
  }
  if (error) fail("cannot list {}: {}", folder.string(), error.message());
  if (safetensors.size() == 1) return plain_or_packed(*safetensors.begin());
  if (safetensors.size() > 1) {
    fail("{} has {} safetensors files, but no {}", folder.string(), safetensors.size(), kIndex);
  }
  if (!others.empty()) refuse_other_format(*others.begin());
  fail("{} has neither {} nor {}", folder.string(), kSingleFile, kIndex);
}

}  // namespace

Checkpoint open_checkpoint(const fs::path& path, const fs::path& base) {
  const FileOpener open_file(base);
  std::error_code ignored;
  if (!fs::is_directory(path, ignored)) {
    if (is_gguf(path)) return {gguf::open(path).tensors};
    if (is_other_format(path) && is_present(path)) refuse_other_format(path);
    return open_file(path);
  }
  const Shards shards = listed_shards(path);
  if (!shards.empty()) return open_shards(path, shards, open_file);
  const fs::path single_file = plain_or_packed(path / kSingleFile);
  return open_file(is_present(single_file) ? single_file : only_weight_file(path));
}

bool stays_inside_folder(const std::string& name) {
  const fs::path path = name;
  const auto is_control = [](unsigned char byte) { return byte < ' '; };
  return !name.empty() && path.is_relative() && std::ranges::none_of(name, is_control) &&
         std::find(path.begin(), path.end(), "..") == path.end();
}

fs::path plain_or_packed(const fs::path& file) {
  fs::path archive = file;
  archive += kArchiveExtension;
  return !is_present(file) && is_present(archive) ? archive : file;
}

bool has_main_checkpoint(const fs::path& folder) {
  return is_present(folder / kIndex) || is_present(plain_or_packed(folder / kSingleFile));
}

void require_listed_shards(const fs::path& folder) {
  for (const auto& [shard, names] : listed_shards(folder)) {
    if (!is_present(plain_or_packed(folder / shard))) {
      fail("{}{} is missing, though {} lists it", (folder / shard).string(), kArchiveExtension,
           kIndex);
    }
  }
}

}  // namespace tare
