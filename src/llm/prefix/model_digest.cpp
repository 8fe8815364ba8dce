#include "llm/prefix/model_digest.h"

#include <sys/stat.h>

#include <algorithm>
#include <span>
#include <variant>

#include "core/error.h"
#include "core/hash.h"
#include "core/thread_pool.h"
#include "io/gguf/file.h"
#include "io/pieces.h"

namespace tare {
namespace {

namespace fs = std::filesystem;

uint64_t checksum_of(const TensorSource& tensor) {
  Hasher hasher;
  hasher.add(std::as_bytes(std::span(tensor.encoding.shared)));
  for (Pieces pieces(tensor); pieces.advance();) hasher.add(pieces.bytes());
  return hasher.digest();
}

}  // namespace

ModelDigest::ModelDigest(const Model& model, const ModelSource& source)
    : settings_{model.config_digest, model.is_rounded ? 1U : 0U}, stored_(model.stored) {
  const auto* folder = std::get_if<fs::path>(&source);
  if (folder == nullptr) return;
  std::error_code error;
  const fs::path path = fs::absolute(*folder, error);
  if (!fs::is_directory(path, error)) {
    std::ranges::transform(gguf::parts_of(path), std::back_inserter(stamps_), stamp_of);
    return;
  }
  for (const auto& entry : fs::directory_iterator(path, error)) {
    const fs::path kind = entry.path().extension();
    if (kind == ".safetensors" || kind == ".tare") stamps_.push_back(stamp_of(entry.path()));
  }
}

uint64_t ModelDigest::compute(int threads) const {
  std::vector<uint64_t> words = settings_;
  words.resize(settings_.size() + 2 * stored_.size());
  ThreadPool(threads).run(static_cast<int>(stored_.size()), [&](size_t index, int) {
    uint64_t* pair = &words[settings_.size() + 2 * index];
    pair[0] = checksum(stored_[index].name);
    pair[1] = checksum_of(stored_[index]);
  });

  // A file that was removed or replaced is still open, and is read as it was.
  for (const Stamp& then : stamps_) {
    const Stamp now = stamp_of(then.file);
    if (now.inode == then.inode && now.modified != then.modified) {
      fail("{} has changed since the model was loaded: load it again", then.file.string());
    }
  }
  return checksum(words);
}

ModelDigest::Stamp ModelDigest::stamp_of(const fs::path& file) {
  struct stat status {};
  if (stat(file.c_str(), &status) != 0) return {file};
  return {file, status.st_ino, status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec};
}

}  // namespace tare
