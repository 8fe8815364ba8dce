// Where a model's weights come from.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "core/slices.h"
#include "io/checkpoint.h"

namespace tare {

struct Vision;

struct WeightRequest {
  std::string name;  ///< Within the text model: "layers.0.mlp.up_proj.weight".
  std::vector<int64_t> shape;
  float typical_value = 0;  ///< What made-up values lie around.
};

class WeightStore {
 public:
  virtual ~WeightStore() = default;

  /// An F32, F16 or BF16 tensor of that very shape. Throws if there is none.
  virtual TensorSource get(const WeightRequest& request) = 0;
  /// The matrices of a tensor of three dimensions.
  virtual std::vector<TensorSource> get_stack(const WeightRequest& request) {
    return unstack(get(request));
  }
  /// Whether it has a weight under that name, rather than making one up.
  [[nodiscard]] virtual bool contains(const std::string& /*name*/) const { return false; }
  /// Says that any weights whose names begin so are left unused on purpose.
  virtual void ignore(const std::string& /*beginning*/) {}
  /// If not, a decoder's graph ends in every token's hidden state.
  [[nodiscard]] virtual bool has_head() const { return true; }
  // The two matrices [vocabulary, hidden] at the ends of a model. If tied, they may be one source.
  virtual TensorSource embedding(const std::vector<int64_t>& shape, bool tied) = 0;
  virtual TensorSource head(const std::vector<int64_t>& shape, bool tied) = 0;

  /// The checkpoint's vision tower, if the decoder is to take its features.
  const Vision* vision = nullptr;
};

/// Some rows of a fused projection are a matrix of their own, named "...qkv_proj.weight[q]". This
/// is the name of the tensor in the checkpoint that a matrix is, or is such a part of.
inline std::string stored_name(const std::string& name) { return name.substr(0, name.find('[')); }

/// A tensor's name without what wraps the text model, such as "model." or "language_model.".
std::string_view unwrapped(std::string_view name);

/// For tensors of one shape. It stops at the first difference.
bool are_equal(const TensorSource& a, const TensorSource& b);

constexpr const char* kEmbeddingName = "embed_tokens.weight";
constexpr const char* kHeadName = "lm_head.weight";

/// The text model's weights in a checkpoint that transformers wrote.
class CheckpointWeights final : public WeightStore {
 public:
  /// `origin` names the checkpoint in messages.
  CheckpointWeights(Checkpoint checkpoint, std::string origin, bool with_head = true);

  [[nodiscard]] bool has_head() const override { return with_head_; }
  /// A weight of the model around the text model, such as a classifier's.
  TensorSource outer(const WeightRequest& request) { return take(request.name, request.shape); }
  [[nodiscard]] bool has_outer(const std::string& name) const { return has(name); }
  /// The names of the `down` factors of the updates that it has given out.
  [[nodiscard]] const std::set<std::string>& updates_taken() const { return updates_taken_; }

  TensorSource get(const WeightRequest& request) override;
  /// A converted or quantised stack has each matrix under a name of its own.
  std::vector<TensorSource> get_stack(const WeightRequest& request) override;
  [[nodiscard]] bool contains(const std::string& name) const override {
    return has(prefix_ + name) || has(prefix_ + part_name(name, 0));
  }
  void ignore(const std::string& beginning) override;
  /// Either of two tied matrices stands in for the other.
  TensorSource embedding(const std::vector<int64_t>& shape, bool tied) override;
  /// As in transformers, tied matrices that are both stored count as one only if they are equal.
  TensorSource head(const std::vector<int64_t>& shape, bool tied) override;

  /// Lines for the user: the checkpoint's own, and one if the text model has weights left over.
  [[nodiscard]] std::vector<std::string> notes() const;

 private:
  [[nodiscard]] bool has(const std::string& name) const {
    return checkpoint_.tensors.contains(name);
  }
  TensorSource take(const std::string& name, const std::vector<int64_t>& shape);

  Checkpoint checkpoint_;
  std::string origin_;
  bool with_head_;
  std::string prefix_;
  std::string head_name_;
  std::set<std::string> taken_;
  std::set<std::string> updates_taken_;
};

}  // namespace tare
