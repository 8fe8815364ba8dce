#include "engine/prefix/model_digest.h"

#include <sys/stat.h>

#include <map>
#include <span>
#include <type_traits>
#include <variant>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "core/error.h"
#include "core/thread_pool.h"
#include "io/pieces.h"

namespace tare {
namespace {

namespace fs = std::filesystem;

class Hash {
 public:
  Hash() { XXH3_64bits_reset(&state_); }

  template <class... Values>
  void add(const Values&... values) {
    (add_one(values), ...);
  }
  [[nodiscard]] uint64_t digest() const { return XXH3_64bits_digest(&state_); }

 private:
  template <class T>
  void add_one(const T& value) {
    if constexpr (std::is_scalar_v<T>) {
      XXH3_64bits_update(&state_, &value, sizeof value);
    } else {
      XXH3_64bits_update(&state_, value.data(), std::span(value).size_bytes());
    }
  }

  XXH3_state_t state_{};
};

uint64_t digest_of(const TensorSource& matrix) {
  Hash hash;
  hash.add(matrix.shape, matrix.encoding.shared);
  if (const Encoding& encoding = matrix.encoding; encoding.is_scaled()) {
    hash.add(encoding.kind, encoding.scaling.group_columns, encoding.scaling.scale_type,
             encoding.scaling.order);
  }
  for (Pieces pieces(matrix); pieces.advance();) hash.add(pieces.bytes());
  return hash.digest();
}

/// Adds the numbers of an operation, besides its matrix. Saved prefixes depend on these and their
/// order, but not on how nodes are wired, which follows from the family.
struct Parameters {
  Hash& hash;

  void operator()(const op::Input& /*op*/) const {}
  void operator()(const op::Embed& /*op*/) const {}
  void operator()(const op::Opaque& /*op*/) const {}
  void operator()(const op::KeepOutputs& /*op*/) const {}
  void operator()(const op::Columns& /*op*/) const {}
  void operator()(const op::Constant& op) const { hash.add(op.row); }
  void operator()(const op::Matmul& op) const { hash.add(op.bias); }
  void operator()(const op::Elementwise& op) const { hash.add(op.scale, op.activation); }
  void operator()(const op::Rotations& op) const {
    hash.add(op.frequencies, op.amplitude);
    if (op.short_context > 0) hash.add(op.short_context);
  }
  void operator()(const op::Groups& op) const { hash.add(op.size, op.norm_weights, op.epsilon); }
  void operator()(const op::Delta& op) const { hash.add(op.parameters, op.epsilon); }
  void operator()(const op::Attention& op) const { hash.add(op.scale, op.window); }
  void operator()(const op::Route& op) const { hash.add(op.normalises, op.expert_scales); }
  void operator()(const op::ExpertMatmul& op) const { hash.add(op.total, op.chosen); }
  void operator()(const op::Mix& op) const { hash.add(op.then.scale); }
};

}  // namespace

ModelDigest::ModelDigest(const Model& model, const ModelSource& source)
    : nodes_(model.graph.nodes()) {
  const auto* folder = std::get_if<fs::path>(&source);
  if (folder == nullptr) return;
  std::error_code error;
  for (const auto& entry : fs::directory_iterator(fs::absolute(*folder, error), error)) {
    const fs::path kind = entry.path().extension();
    if (kind == ".safetensors" || kind == ".tare") stamps_.push_back(stamp_of(entry.path()));
  }
}

uint64_t ModelDigest::compute(int threads) const {
  std::map<std::string_view, size_t> index_of;
  std::vector<const TensorSource*> matrices;
  for (const Node& node : nodes_) {
    const TensorSource* matrix = matrix_of(node);
    if (matrix != nullptr && index_of.try_emplace(matrix->name, matrices.size()).second) {
      matrices.push_back(matrix);
    }
  }
  std::vector<uint64_t> digests(matrices.size());
  ThreadPool(threads).run(static_cast<int>(matrices.size()),
                          [&](int index, int) { digests[index] = digest_of(*matrices[index]); });

  // A file that was removed or replaced is still open, and is read as it was.
  for (const Stamp& then : stamps_) {
    const Stamp now = stamp_of(then.file);
    if (now.inode == then.inode && now.modified != then.modified) {
      fail("{} has changed since the model was loaded: load it again", then.file.string());
    }
  }
  Hash hash;
  for (const Node& node : nodes_) {
    if (const TensorSource* matrix = matrix_of(node)) hash.add(digests[index_of[matrix->name]]);
    std::visit(Parameters{hash}, node.op);
  }
  return hash.digest();
}

ModelDigest::Stamp ModelDigest::stamp_of(const fs::path& file) {
  struct stat status {};
  if (stat(file.c_str(), &status) != 0) return {file};
  return {file, status.st_ino, status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec};
}

}  // namespace tare
