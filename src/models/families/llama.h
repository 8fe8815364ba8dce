// Llama's graph, which several families share but for a few options.
#pragma once

#include <vector>

#include "models/decoder.h"
#include "models/family.h"

namespace tare {

struct LlamaOptions {
  AttentionBlock attention = {};  ///< Its rotations and window are filled in for each layer.
  bool mlp_bias = false;
  std::vector<int> windows = {};  ///< One for each layer, or none at all.
};

Model build_llama(const Config& config, WeightStore& weights, const LlamaOptions& options);

}  // namespace tare
