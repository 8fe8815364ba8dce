// The mixture of experts that takes the place of a layer's MLP.
#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

#include "llm/models/decoder.h"

namespace tare {

/// What a mixture's weights are called within its layer. A name with a "{}" stands for one matrix
/// for each expert, under its number, and any other for a stack of them in three dimensions.
struct ExpertNames {
  std::string router;
  std::string gate;
  std::string up;  ///< Empty if `gate` holds each expert's gate and then its up projection.
  std::string down;
};

/// As transformers holds them in memory.
inline ExpertNames fused_expert_names() {
  return {"mlp.gate.weight", "mlp.experts.gate_up_proj", "", "mlp.experts.down_proj"};
}

struct MixtureBlock {
  int experts = 0;
  int intermediate = 0;  ///< Of each expert.
  RoutingOptions routing = {};
  Activation activation = Activation::kSilu;
  /// For made-up weights, and for messages. A checkpoint may have any family's names.
  ExpertNames usual_names = fused_expert_names();
  float scale = 1;            ///< Of the chosen experts' sum.
  int shared_size = 0;        ///< That of an expert that every token has too, if there is one.
  bool gates_shared = false;  ///< Whether that one is weighed by a sigmoid, as in Qwen's models.
};

/// Reads the number of experts, how many are chosen, and the activation. transformers takes the
/// number under two keys, of which the family has a default for `count_key`.
MixtureBlock read_mixture(const Config& config, std::string_view count_key,
                          std::string_view size_key);

/// Whether Qwen's `mlp_only_layers` and `decoder_sparse_step` leave a layer its mixture.
bool has_experts(const Config& config, int layer);

/// A mixture as DeepSeek has it, with shared experts and a choice among groups. Under a sigmoid,
/// the router has a bias that bears on the choice alone.
MixtureBlock read_deepseek_mixture(const Config& config, bool is_sigmoid, bool has_groups);

/// The residual `x`, plus a whole mixture of `y`, with any shared expert.
Value add_mixture(Decoder& decoder, WeightStore& weights, Value x, Value y,
                  const std::string& layer, const MixtureBlock& block);

/// Adds mixtures to a graph.
class Mixture {
 public:
  /// `layer` is such as "layers.0".
  Mixture(TokenGraph& graph, WeightStore& weights, std::string layer, MixtureBlock block);

  /// Each token's choices.
  Value route(Value x);
  /// The weighted sum of down(activation(gate(x)) * up(x)) over each token's choices.
  Value experts(Value x, Value topk);
  Value operator()(Value x) { return experts(x, route(x)); }

 private:
  /// The first name of a module that the checkpoint has, in any block and any of the forms.
  [[nodiscard]] std::optional<std::string> find(
      std::initializer_list<std::string_view> forms,
      std::initializer_list<std::string_view> modules) const;
  [[nodiscard]] std::string name_of(std::string_view pattern, int expert = 0) const;
  std::vector<TensorSource> matrices(std::string_view pattern, int rows, int columns);

  TokenGraph& graph_;
  WeightStore& weights_;
  std::string layer_;
  MixtureBlock block_;
  ExpertNames names_;
};

}  // namespace tare
