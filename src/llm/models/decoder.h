// The blocks that decoder-only transformers are made of, under transformers' names for them.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "io/config.h"
#include "llm/models/model.h"
#include "llm/models/rope.h"
#include "llm/models/weight_store.h"
#include "llm/ops/token_graph.h"

namespace tare {

constexpr int kMaxLayers = 1024;

struct Sizes {
  int vocabulary;
  int hidden;
  int intermediate;
  int layers;
  int heads;
  int kv_heads;
  int head_size;
};

struct AttentionBlock {
  std::optional<Value> rope_table;
  int window = 0;
  double scale = 0;  ///< Of the scores. Zero stands for 1 / sqrt(head size).
  bool input_bias = false;
  bool output_bias = false;
  bool head_norms = false;   ///< Whether each head of queries and of keys is normalised.
  bool is_fused = false;     ///< Whether the family usually has one matrix, qkv_proj.
  bool whole_norms = false;  ///< Whether queries and keys are normalised over all their heads.
  bool has_sinks = false;
  double cap = 0;  ///< Of the scaled scores, if it is not zero.
  /// Whether rope turns neighbours, rather than elements half of its width apart.
  bool is_interleaved = false;
  std::optional<Value> query_table = {};  ///< If set, the queries' own `rope_table`.
};

struct MlpBlock {
  Activation activation = Activation::kSilu;
  bool bias = false;
  bool is_fused = false;  ///< Whether the family usually has one matrix, gate_up_proj.
  int size = 0;           ///< Zero stands for the model's intermediate size.
};

/// Some of the rows of a fused projection.
struct Part {
  std::string_view label;
  int rows;
  /// If not zero, the first `interleaved` rows of each head of this size are neighbours that rope
  /// turns together. They are reordered, so that each pair is half of that apart.
  int head_size = 0;
  int interleaved = 0;
};

/// Adds blocks to a model's graph. A `name` is that of a module: "layers.0.self_attn".
class Decoder {
 public:
  /// Every norm multiplies by `norm_offset` + its weights.
  Decoder(const Config& config, WeightStore& weights, float norm_offset = 0);

  [[nodiscard]] const Sizes& sizes() const { return sizes_; }
  [[nodiscard]] NormOptions norm_options() const { return norm_options_; }
  TokenGraph& graph() { return model_.graph; }

  Value embed();
  /// With that part of images' features in their tokens' rows, if the model has one: see Vision.
  Value with_images(Value x, int part = 0);
  /// Of the embedding, and of the KV cache.
  [[nodiscard]] DType dtype() const { return model_.dtype; }
  Value rope_table(const Rope& rope);
  Value norm(Value x, const std::string& name) { return norm(x, name, sizes_.hidden); }
  /// Of each group of `size` elements.
  Value norm(Value x, const std::string& name, int size);
  /// The same without weights.
  Value plain_norm(Value x, int size);
  Value linear(Value x, const std::string& name, int outputs, bool bias = false);
  /// The products of a matrix whose rows are those of each part in turn, `repeats` times over.
  std::vector<Value> linear_parts(Value x, const std::string& name, const std::vector<Part>& parts,
                                  bool bias = false, int repeats = 1);
  /// Grouped-query attention, with its four projections.
  Value attention(Value x, const std::string& name, const AttentionBlock& block);
  /// What comes between those: the heads' norms and rotation, and attention itself.
  Value attend(Value queries, Value keys, Value values, const std::string& name,
               const AttentionBlock& block);
  /// activation(gate(x)) * up(x).
  Value gated(Value x, const std::string& name, const MlpBlock& block);
  /// The down projection of that.
  Value mlp(Value x, const std::string& name, const MlpBlock& block);
  /// The final norm and the output head, for the tokens whose logits are asked for. With a
  /// cap, the logits are cap * tanh(logits / cap). Without a head, it is the norm of every token.
  Value logits(Value x, std::optional<double> cap = {}, float factor = 1);

  Model finish() { return std::move(model_); }

 private:
  /// The products of the modules "LABEL_proj", which a checkpoint may also have fused into one.
  std::vector<Value> projections(Value x, const std::string& name, std::string_view fused_label,
                                 const std::vector<Part>& parts, bool bias, bool is_usually_fused);

  WeightStore& weights_;
  Sizes sizes_;
  NormOptions norm_options_;
  bool tied_;
  Model model_;
};

std::string layer_name(int layer);

/// `final_logit_softcapping`, if it is set.
std::optional<double> read_logit_cap(const Config& config);

/// A head's size under that key, or `otherwise`.
int read_head_size(const Config& config, std::string_view key, int otherwise);
/// A number of KV heads under that key, which must divide `heads`, or `otherwise`.
int read_kv_heads(const Config& config, std::string_view key, int heads, int otherwise);

Activation read_activation(const Config& config, std::string_view key);

/// Each layer's attention window, or 0 if it has none. Where the configuration has no
/// `layer_types`, `slides` says which layers take `window`.
std::vector<int> read_windows(const Config& config, std::optional<int> window,
                              const std::function<bool(int layer)>& slides);

/// `sliding_window`, if it is set.
std::optional<int> read_window(const Config& config);

}  // namespace tare
