// Phi-3 and Phi-4: Llama with fused projections, and a rope that may be partial or LongRoPE.
#include "llm/models/families/llama.h"

namespace tare {
namespace {

Model build_phi3(const Config& config, WeightStore& weights) {
  const std::optional<int> window = read_window(config);
  const auto slides = [&](int /*layer*/) { return window.has_value(); };
  return build_llama(config, weights,
                     {.attention = {.is_fused = true},
                      .windows = read_windows(config, window, slides),
                      .rope = {.may_be_partial = true, .yarn_is_longrope = true}});
}

}  // namespace

extern const Family kPhi3 = {
    .model_type = "phi3",
    .defaults = R"({
      "vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192,
      "num_hidden_layers": 32, "num_attention_heads": 32, "hidden_act": "silu",
      "max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
      "rms_norm_eps": 1e-5})",
    .build = build_phi3,
};

}  // namespace tare
