// Llama's graph, which several families share but for a few options.
#pragma once

#include <functional>
#include <vector>

#include "llm/models/decoder.h"
#include "llm/models/family.h"
#include "llm/models/mixture.h"

namespace tare {

struct LlamaOptions {
  /// Its rotations and window are filled in for each layer. If it is fused, so is the MLP.
  AttentionBlock attention = {};
  bool mlp_bias = false;
  std::vector<int> windows = {};  ///< One for each layer, or none at all.
  /// If set, it gives the mixture that takes the place of a layer's MLP, or null.
  std::function<const MixtureBlock*(int layer)> mixture = {};
  std::vector<int> rotates = {};  ///< The same: zero for a layer without rope.
  RopeOptions rope = {};
  /// As in RopeScaling, for the queries alone.
  float query_growth = 0;
  int growth_period = 1;
};

Model build_llama(const Config& config, WeightStore& weights, const LlamaOptions& options);

}  // namespace tare
