// SmolLM3: Llama, in which every few layers have no rope.
#include "llm/models/families/llama.h"

namespace tare {
namespace {

/// Despite the key's name, a layer with a zero there has none.
std::vector<int> read_rotates(const Config& config) {
  const int layers = config.integer("num_hidden_layers", {1, kMaxLayers});
  std::vector<int> rotates = config.integers("no_rope_layers");
  if (config.has("no_rope_layers") && std::ssize(rotates) < layers) {
    config.refuse("no_rope_layers", "the model has " + std::to_string(layers) + " layers");
  }
  while (std::ssize(rotates) < layers) {
    const int interval = config.integer("no_rope_layer_interval", {1, kMaxLayers});
    rotates.push_back((rotates.size() + 1) % interval != 0 ? 1 : 0);
  }
  return rotates;
}

Model build_smollm3(const Config& config, WeightStore& weights) {
  const std::vector<int> rotates = read_rotates(config);
  const std::optional<int> window = read_window(config);
  const auto slides = [&](int layer) {
    return config.flag("use_sliding_window") && window && rotates[layer] == 0;
  };
  const bool bias = config.flag("attention_bias");
  return build_llama(config, weights,
                     {.attention = {.input_bias = bias, .output_bias = bias},
                      .mlp_bias = config.flag("mlp_bias"),
                      .windows = read_windows(config, window, slides),
                      .rotates = rotates});
}

}  // namespace

extern const Family kSmolLm3 = {
    .model_type = "smollm3",
    .defaults = R"({
      "vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 11008,
      "num_hidden_layers": 36, "num_attention_heads": 16, "num_key_value_heads": 4,
      "hidden_act": "silu", "max_position_embeddings": 32768, "rms_norm_eps": 1e-6,
      "tie_word_embeddings": true, "no_rope_layer_interval": 4, "rope_theta": 2000000})",
    .build = build_smollm3,
};

}  // namespace tare
