// Qwen3-MoE: Qwen3 with a mixture of experts for most MLPs, or for all.
#include "llm/models/families/llama.h"

namespace tare {
namespace {

Model build(const Config& config, WeightStore& weights) {
  MixtureBlock mixture = read_mixture(config, "num_experts", "moe_intermediate_size");
  mixture.routing.normalises = config.flag("norm_topk_prob");
  const auto mixture_in = [&](int layer) {
    return has_experts(config, layer) ? &mixture : nullptr;
  };
  const auto window = config.flag("use_sliding_window") ? read_window(config) : std::nullopt;
  const bool bias = config.flag("attention_bias");
  return build_llama(
      config, weights,
      {.attention = {.input_bias = bias, .output_bias = bias, .head_norms = true},
       .windows = read_windows(config, window, [&](int /*layer*/) { return window.has_value(); }),
       .mixture = mixture_in});
}

}  // namespace

extern const Family kQwen3Moe = {
    .model_type = "qwen3_moe",
    .defaults = R"({
      "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144,
      "num_hidden_layers": 24, "num_attention_heads": 32, "num_key_value_heads": 4,
      "hidden_act": "silu", "max_position_embeddings": 32768, "rms_norm_eps": 1e-6,
      "sliding_window": 4096, "decoder_sparse_step": 1, "moe_intermediate_size": 768,
      "num_experts": 128, "num_experts_per_tok": 8})",
    .build = build,
};

}  // namespace tare
