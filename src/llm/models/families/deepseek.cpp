// DeepSeek V2 and V3: latent attention, and after a few dense layers, many small experts beside
// shared ones. V2 weighs its experts by a softmax, and V3 by a sigmoid.
#include "llm/models/family.h"
#include "llm/models/latent_attention.h"
#include "llm/models/mixture.h"

namespace tare {
namespace {

Model build_deepseek_layers(const Config& config, WeightStore& weights,
                            const MixtureBlock& mixture) {
  const LatentBlock attention = read_latent_attention(config);
  Decoder decoder(config, weights);
  TokenGraph& graph = decoder.graph();
  const Rope rope = read_rope(config, attention.turned_size);
  const int dense_layers = config.integer("first_k_dense_replace", {0, kMaxLayers});
  if (config.flag("mlp_bias")) config.refuse("mlp_bias", "that is not supported");
  // A further layer predicts a second token.
  weights.ignore(layer_name(decoder.sizes().layers) + ".");

  Value x = decoder.embed();
  const Value rope_table = decoder.rope_table(rope);
  for (int i = 0; i < decoder.sizes().layers; ++i) {
    const std::string layer = layer_name(i);
    Value y = decoder.norm(x, layer + ".input_layernorm");
    x = graph.add(
        x, latent_attention(decoder, weights, y, rope_table, layer + ".self_attn", attention));

    y = decoder.norm(x, layer + ".post_attention_layernorm");
    x = i < dense_layers ? graph.add(x, decoder.mlp(y, layer + ".mlp", {mixture.activation}))
                         : add_mixture(decoder, weights, x, y, layer, mixture);
  }
  decoder.logits(x);
  return decoder.finish();
}

Model build_deepseek_v2(const Config& config, WeightStore& weights) {
  const std::string method = config.text("topk_method");
  if (method != "greedy" && method != "group_limited_greedy") {
    config.refuse("topk_method", "only greedy and group_limited_greedy work");
  }
  return build_deepseek_layers(
      config, weights, read_deepseek_mixture(config, /*is_sigmoid=*/false, method != "greedy"));
}

Model build_deepseek_v3(const Config& config, WeightStore& weights) {
  return build_deepseek_layers(
      config, weights, read_deepseek_mixture(config, /*is_sigmoid=*/true, /*has_groups=*/true));
}

}  // namespace

extern const Family kDeepseekV2 = {
    .model_type = "deepseek_v2",
    .defaults = R"({
      "vocab_size": 102400, "hidden_size": 4096, "intermediate_size": 11008,
      "num_hidden_layers": 32, "num_attention_heads": 32, "hidden_act": "silu",
      "max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "head_dim": 64, "kv_lora_rank": 512,
      "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
      "first_k_dense_replace": 0, "moe_intermediate_size": 1407, "n_routed_experts": 64,
      "n_shared_experts": 2, "routed_scaling_factor": 1, "topk_method": "greedy"})",
    .build = build_deepseek_v2,
};

extern const Family kDeepseekV3 = {
    .model_type = "deepseek_v3",
    .defaults = R"({
      "vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432,
      "num_hidden_layers": 61, "num_attention_heads": 128, "hidden_act": "silu",
      "max_position_embeddings": 4096, "rms_norm_eps": 1e-6, "head_dim": 64, "kv_lora_rank": 512,
      "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
      "first_k_dense_replace": 3, "moe_intermediate_size": 2048, "n_routed_experts": 256,
      "n_shared_experts": 1, "routed_scaling_factor": 2.5, "num_experts_per_tok": 8, "n_group": 8,
      "topk_group": 4, "norm_topk_prob": true})",
    .build = build_deepseek_v3,
};

}  // namespace tare
