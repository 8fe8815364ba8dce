// The mixture of experts that takes the place of a layer's MLP.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "models/decoder.h"

namespace tare {

/// One way in which checkpoints name a mixture's weights, within its layer. If the names have a
/// "{}", each expert is stored apart, under its number. If not, all are fused in tensors of three
/// dimensions, and `gate` holds each expert's gate and then its up projection.
struct ExpertNames {
  std::string_view router;
  std::string_view gate;
  std::string_view up;
  std::string_view down;
};

/// As transformers holds them in memory.
constexpr ExpertNames kFusedExperts = {"mlp.gate.weight", "mlp.experts.gate_up_proj", "",
                                       "mlp.experts.down_proj"};

struct MixtureBlock {
  int experts = 0;
  int intermediate = 0;  ///< Of each expert.
  RoutingOptions routing = {};
  Activation activation = Activation::kSilu;
  /// The first that the checkpoint has is used, or else the last.
  std::span<const ExpertNames> spellings = {};
};

/// Reads the number of experts, how many are chosen, and the activation. transformers takes the
/// number under two keys, of which the family has a default for `count_key`.
MixtureBlock read_mixture(const Config& config, std::string_view count_key,
                          std::string_view size_key, std::span<const ExpertNames> spellings);

/// Adds mixtures to a graph.
class Mixture {
 public:
  /// `layer` is such as "layers.0".
  Mixture(TokenGraph& graph, WeightStore& weights, std::string layer, MixtureBlock block);

  /// Each token's choices.
  Value route(Value x);
  /// The weighted sum of down(activation(gate(x)) * up(x)) over each token's choices.
  Value experts(Value x, Value choices);
  Value operator()(Value x) { return experts(x, route(x)); }

 private:
  [[nodiscard]] std::string name_of(std::string_view pattern, int expert = 0) const;
  std::vector<TensorSource> matrices(std::string_view pattern, int rows, int columns);

  TokenGraph& graph_;
  WeightStore& weights_;
  std::string layer_;
  MixtureBlock block_;
  ExpertNames names_;
};

}  // namespace tare
