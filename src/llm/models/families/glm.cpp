// GLM-4, whose rope turns half of each head. The dense models turn neighbours, and those from 0414
// on have a norm after each block too. GLM-4.5 has DeepSeek V3's mixture of experts.
#include "llm/models/families/llama.h"

namespace tare {
namespace {

template <bool HasLaterNorms>
Model build_glm(const Config& config, WeightStore& weights) {
  Decoder decoder(config, weights);
  const Rope rope = read_rope(config, decoder.sizes().head_size, {.may_be_partial = true});
  const MlpBlock mlp{.activation = read_activation(config, "hidden_act"), .is_fused = true};
  AttentionBlock attention{.input_bias = config.flag("attention_bias"), .is_interleaved = true};

  Value x = decoder.embed();
  attention.rope_table = decoder.rope_table(rope);
  for (int i = 0; i < decoder.sizes().layers; ++i) {
    const std::string layer = layer_name(i);
    const auto add = [&](Value y, const char* norm) {
      x = decoder.graph().add(x, HasLaterNorms ? decoder.norm(y, layer + norm) : y);
    };
    Value y = decoder.norm(x, layer + ".input_layernorm");
    add(decoder.attention(y, layer + ".self_attn", attention), ".post_self_attn_layernorm");
    y = decoder.norm(x, layer + ".post_attention_layernorm");
    add(decoder.mlp(y, layer + ".mlp", mlp), ".post_mlp_layernorm");
  }
  decoder.logits(x);
  return decoder.finish();
}

Model build_glm_moe(const Config& config, WeightStore& weights) {
  const MixtureBlock mixture =
      read_deepseek_mixture(config, /*is_sigmoid=*/true, /*has_groups=*/true);
  const int dense_layers = config.integer("first_k_dense_replace", {0, kMaxLayers});
  // A further layer predicts a second token.
  weights.ignore(layer_name(config.integer("num_hidden_layers", {1, kMaxLayers})) + ".");
  return build_llama(
      config, weights,
      {.attention = {.input_bias = config.flag("attention_bias"),
                     .head_norms = config.flag("use_qk_norm")},
       .mixture = [&](int layer) { return layer < dense_layers ? nullptr : &mixture; },
       .rope = {.may_be_partial = true}});
}

constexpr std::string_view kGlmDefaults = R"({
  "vocab_size": 151552, "hidden_size": 4096, "intermediate_size": 13696, "num_hidden_layers": 40,
  "num_attention_heads": 32, "num_key_value_heads": 2, "head_dim": 128, "hidden_act": "silu",
  "max_position_embeddings": 131072, "rms_norm_eps": 1.5625e-7, "attention_bias": true,
  "partial_rotary_factor": 0.5})";

}  // namespace

extern const Family kGlm = {
    .model_type = "glm", .defaults = kGlmDefaults, .build = build_glm<false>};
extern const Family kGlm4 = {
    .model_type = "glm4", .defaults = kGlmDefaults, .build = build_glm<true>};

extern const Family kGlm4Moe = {
    .model_type = "glm4_moe",
    .defaults = R"({
      "vocab_size": 151552, "hidden_size": 4096, "intermediate_size": 10944,
      "num_hidden_layers": 46, "num_attention_heads": 96, "num_key_value_heads": 8,
      "hidden_act": "silu", "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
      "partial_rotary_factor": 0.5, "moe_intermediate_size": 1408, "num_experts_per_tok": 8,
      "n_shared_experts": 1, "n_routed_experts": 128, "routed_scaling_factor": 1, "n_group": 1,
      "topk_group": 1, "first_k_dense_replace": 1, "norm_topk_prob": true})",
    .build = build_glm_moe,
};

}  // namespace tare
