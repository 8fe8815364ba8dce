// The blocks that decoder-only transformers are made of, under transformers' names for them.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "graph/token_graph.h"
#include "io/config.h"
#include "models/model.h"
#include "models/rope.h"
#include "models/weight_store.h"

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
  Value rotations;
  int window = 0;
  double scale = 0;  ///< Of the scores. Zero stands for 1 / sqrt(head size).
  bool input_bias = false;
  bool output_bias = false;
  bool head_norms = false;  ///< Whether each head of queries and of keys is normalised.
};

struct MlpBlock {
  Activation activation = Activation::kSilu;
  bool bias = false;
};

/// Adds blocks to a model's graph. A `name` is that of a module: "layers.0.self_attn".
class Decoder {
 public:
  /// Every norm multiplies by `norm_offset` + its weights.
  Decoder(const Config& config, WeightStore& weights, float norm_offset = 0);

  [[nodiscard]] const Sizes& sizes() const { return sizes_; }
  TokenGraph& graph() { return model_.graph; }

  Value embed();
  Value rotations(const Rope& rope);
  Value norm(Value x, const std::string& name) { return norm(x, name, sizes_.hidden); }
  /// Grouped-query attention, with its four projections.
  Value attention(Value x, const std::string& name, const AttentionBlock& block);
  /// down(activation(gate(x)) * up(x)).
  Value mlp(Value x, const std::string& name, const MlpBlock& block);
  /// The final norm and the output head, for the tokens whose logits are asked for.
  Value logits(Value x);

  Model finish() { return std::move(model_); }

 private:
  Value norm(Value x, const std::string& name, int size);
  Value linear(Value x, const std::string& name, int outputs, bool bias);

  WeightStore& weights_;
  Sizes sizes_;
  NormOptions norm_options_;
  bool tied_;
  Model model_;
};

std::string layer_name(int layer);

Activation read_activation(const Config& config, std::string_view key);

/// Each layer's attention window, or 0 if it has none. Where the configuration has no
/// `layer_types`, `slides` says which layers take `window`.
std::vector<int> read_windows(const Config& config, std::optional<int> window,
                              const std::function<bool(int layer)>& slides);

/// `sliding_window`, if it is set.
std::optional<int> read_window(const Config& config);

}  // namespace tare
