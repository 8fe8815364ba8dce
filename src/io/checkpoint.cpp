#include "io/checkpoint.h"

#include <algorithm>
#include <set>

#include "core/error.h"
#include "io/config.h"
#include "io/file.h"
#include "io/safetensors.h"
#include "io/untrusted_text.h"

namespace tare {
namespace {

namespace fs = std::filesystem;

constexpr const char* kIndex = "model.safetensors.index.json";
constexpr const char* kSingleFile = "model.safetensors";
constexpr int64_t kMaxIndexBytes = 100'000'000;

/// The names of the tensors in each shard.
using Shards = std::map<std::string, std::vector<std::string>>;

bool is_other_format(const fs::path& file) {
  const fs::path extension = file.extension();
  return extension == ".bin" || extension == ".pt" || extension == ".pth" || extension == ".ckpt" ||
         extension == ".gguf";
}

[[noreturn]] void refuse_other_format(const fs::path& file) {
  if (file.extension() == ".gguf") fail("{} is GGUF, but Tare reads safetensors", file.string());
  fail("{} is a pickle, which can run code and is never opened: convert it to safetensors",
       file.string());
}

bool stays_inside_folder(const std::string& name) {
  const fs::path path = name;
  const auto is_control = [](unsigned char byte) { return byte < ' '; };
  return !name.empty() && path.is_relative() && std::ranges::none_of(name, is_control) &&
         std::find(path.begin(), path.end(), "..") == path.end();
}

Shards read_index(const fs::path& file) {
  const Config index = Config::read(file, kMaxIndexBytes);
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

Checkpoint open_file(const fs::path& file) {
  Checkpoint checkpoint;
  for (TensorSource& tensor : open_safetensors(file)) {
    TensorSource& entry = checkpoint.tensors[tensor.name];
    entry = std::move(tensor);
  }
  return checkpoint;
}

Checkpoint open_shards(const fs::path& folder, const Shards& shards) {
  Checkpoint checkpoint;
  for (const auto& [shard, names] : shards) {
    Checkpoint part = open_file(folder / shard);
    for (const std::string& name : names) {
      if (!checkpoint.tensors.insert(part.tensors.extract(name)).inserted) {
        fail("{} lacks {}, which {} places there", (folder / shard).string(), quote(name), kIndex);
      }
    }
  }
  if (is_present(folder / kSingleFile) && !shards.contains(kSingleFile)) {
    checkpoint.notes.push_back(fmt::format("{} is not used, since {} lists other files",
                                           (folder / kSingleFile).string(), kIndex));
  }
  return checkpoint;
}

fs::path only_weight_file(const fs::path& folder) {
  std::set<fs::path> safetensors;
  std::set<fs::path> others;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; entry != end; entry.increment(error)) {
    const fs::path& file = entry->path();
    if (file.filename().string().starts_with('.')) continue;
    if (file.extension() == ".safetensors") safetensors.insert(file);
    if (is_other_format(file)) others.insert(file);
  }
  if (error) fail("cannot list {}: {}", folder.string(), error.message());
  if (safetensors.size() == 1) return *safetensors.begin();
  if (safetensors.size() > 1) {
    fail("{} has {} safetensors files, but no {}", folder.string(), safetensors.size(), kIndex);
  }
  if (!others.empty()) refuse_other_format(*others.begin());
  fail("{} has neither {} nor {}", folder.string(), kSingleFile, kIndex);
}

}  // namespace

Checkpoint open_checkpoint(const fs::path& path) {
  std::error_code ignored;
  if (!fs::is_directory(path, ignored)) {
    if (is_other_format(path) && is_present(path)) refuse_other_format(path);
    return open_file(path);
  }
  const bool has_single_file = is_present(path / kSingleFile);
  if (is_present(path / kIndex)) {
    const Shards shards = read_index(path / kIndex);
    // Saving one file over a sharded model removes the shards, and leaves their index.
    const auto is_there = [&](const auto& shard) { return is_present(path / shard.first); };
    if (!has_single_file || std::ranges::any_of(shards, is_there)) return open_shards(path, shards);
  }
  return open_file(has_single_file ? path / kSingleFile : only_weight_file(path));
}

}  // namespace tare
