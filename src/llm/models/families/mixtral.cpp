// Mixtral: Mistral with a mixture of experts for each MLP.
#include "llm/models/families/llama.h"

namespace tare {
namespace {

Model build_mixtral(const Config& config, WeightStore& weights) {
  const MixtureBlock mixture = read_mixture(config, "num_local_experts", "intermediate_size");
  const std::optional<int> window = read_window(config);
  return build_llama(
      config, weights,
      {.windows = read_windows(config, window, [&](int /*layer*/) { return window.has_value(); }),
       .mixture = [&](int /*layer*/) { return &mixture; }});
}

}  // namespace

extern const Family kMixtral = {
    .model_type = "mixtral",
    .defaults = R"({
      "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336,
      "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
      "hidden_act": "silu", "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
      "rope_theta": 1000000.0, "num_local_experts": 8, "num_experts_per_tok": 2})",
    .build = build_mixtral,
};

}  // namespace tare
