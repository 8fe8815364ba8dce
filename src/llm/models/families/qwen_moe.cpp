// Qwen2-MoE and Qwen3-MoE: Qwen with a mixture of experts for most MLPs, or for all.
#include "llm/models/families/llama.h"

namespace tare {
namespace {

Model build_qwen_moe(const Config& config, WeightStore& weights, LlamaOptions options,
                     int shared_size) {
  MixtureBlock mixture = read_mixture(config, "num_experts", "moe_intermediate_size");
  mixture.routing.rule.normalises = config.flag("norm_topk_prob");
  mixture.shared_size = shared_size;
  mixture.gates_shared = true;
  options.mixture = [&](int layer) { return has_experts(config, layer) ? &mixture : nullptr; };
  return build_llama(config, weights, options);
}

std::optional<int> window_in_use(const Config& config) {
  return config.flag("use_sliding_window") ? read_window(config) : std::nullopt;
}

Model build_qwen2_moe(const Config& config, WeightStore& weights) {
  const std::optional<int> window = window_in_use(config);
  const auto slides = [&](int layer) {
    return window && layer % 2 == 0 && layer < config.integer("max_window_layers", {0, kMaxLayers});
  };
  return build_qwen_moe(config, weights,
                        {.attention = {.input_bias = config.flag("qkv_bias")},
                         .windows = read_windows(config, window, slides)},
                        config.integer("shared_expert_intermediate_size", {1, 1 << 20}));
}

Model build_qwen3_moe(const Config& config, WeightStore& weights) {
  const std::optional<int> window = window_in_use(config);
  const bool bias = config.flag("attention_bias");
  return build_qwen_moe(
      config, weights,
      {.attention = {.input_bias = bias, .output_bias = bias, .head_norms = true},
       .windows = read_windows(config, window, [&](int /*layer*/) { return window.has_value(); })},
      0);
}

}  // namespace

extern const Family kQwen2Moe = {
    .model_type = "qwen2_moe",
    .defaults = R"({
      "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 5632,
      "num_hidden_layers": 24, "num_attention_heads": 16, "num_key_value_heads": 16,
      "hidden_act": "silu", "max_position_embeddings": 32768, "rms_norm_eps": 1e-6,
      "sliding_window": 4096, "max_window_layers": 28, "decoder_sparse_step": 1,
      "moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632, "num_experts": 60,
      "num_experts_per_tok": 4, "qkv_bias": true})",
    .build = build_qwen2_moe,
};

extern const Family kQwen3Moe = {
    .model_type = "qwen3_moe",
    .defaults = R"({
      "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144,
      "num_hidden_layers": 24, "num_attention_heads": 32, "num_key_value_heads": 4,
      "hidden_act": "silu", "max_position_embeddings": 32768, "rms_norm_eps": 1e-6,
      "sliding_window": 4096, "decoder_sparse_step": 1, "moe_intermediate_size": 768,
      "num_experts": 128, "num_experts_per_tok": 8})",
    .build = build_qwen3_moe,
};

}  // namespace tare
