// Mistral: Llama with a sliding window. transformers calls one with `layer_types` Ministral.
// Ministral 3 also lengthens its queries, by a step for each trained context that has passed.
#include "llm/models/families/llama.h"

namespace tare {
namespace {

constexpr std::string_view kMistralDefaults = R"({
  "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
  "num_attention_heads": 32, "num_key_value_heads": 8, "hidden_act": "silu",
  "max_position_embeddings": 131072, "rms_norm_eps": 1e-6, "sliding_window": 4096})";

LlamaOptions read_options(const Config& config) {
  const std::optional<int> window = read_window(config);
  return {.windows =
              read_windows(config, window, [&](int /*layer*/) { return window.has_value(); })};
}

Model build_mistral(const Config& config, WeightStore& weights) {
  return build_llama(config, weights, read_options(config));
}

Model build_ministral3(const Config& config, WeightStore& weights) {
  const Config rope = rope_parameters(config);
  LlamaOptions options = read_options(config);
  options.query_growth = static_cast<float>(rope.number("llama_4_scaling_beta", {0, 1e3}));
  options.growth_period = rope.integer("original_max_position_embeddings", kContextLengths);
  return build_llama(config, weights, options);
}

}  // namespace

extern const Family kMistral = {.model_type = "mistral",
                                .multimodal_type = "mistral3",
                                .defaults = kMistralDefaults,
                                .build = build_mistral};
extern const Family kMinistral = {
    .model_type = "ministral", .defaults = kMistralDefaults, .build = build_mistral};

extern const Family kMinistral3 = {
    .model_type = "ministral3",
    .multimodal_type = "mistral3",
    .defaults = R"({
      "vocab_size": 131072, "hidden_size": 4096, "intermediate_size": 14336,
      "num_hidden_layers": 34, "num_attention_heads": 32, "num_key_value_heads": 8,
      "head_dim": 128, "hidden_act": "silu", "max_position_embeddings": 262144,
      "rms_norm_eps": 1e-5,
      "rope_parameters": {"type": "yarn", "rope_theta": 1000000, "factor": 16,
                          "original_max_position_embeddings": 16384, "mscale": 1,
                          "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1}})",
    .build = build_ministral3,
};

}  // namespace tare
