// Granite-MoE: Mixtral with constant factors on the embedding, the scores of attention, each
// block's result and the logits.
#include "llm/models/family.h"
#include "llm/models/mixture.h"

namespace tare {
namespace {

Model build(const Config& config, WeightStore& weights) {
  Decoder decoder(config, weights);
  TokenGraph& graph = decoder.graph();
  const auto factor = [&](std::string_view key) {
    return static_cast<float>(config.number(key, {1e-9, 1e9}));
  };
  const float embedding_factor = factor("embedding_multiplier");
  const float block_factor = factor("residual_multiplier");
  const float logits_divisor = factor("logits_scaling");
  const bool bias = config.flag("attention_bias");
  AttentionBlock attention{
      .scale = factor("attention_multiplier"), .input_bias = bias, .output_bias = bias};
  const Rope rope = read_rope(config, decoder.sizes().head_size);
  MixtureBlock mixture = read_mixture(config, "num_local_experts", "intermediate_size");
  mixture.usual_names = {"block_sparse_moe.router.layer.weight",
                         "block_sparse_moe.input_linear.weight", "",
                         "block_sparse_moe.output_linear.weight"};

  Value x = graph.scale(decoder.embed(), embedding_factor);
  attention.rope_table = decoder.rope_table(rope);
  for (int i = 0; i < decoder.sizes().layers; ++i) {
    const std::string layer = layer_name(i);

    Value y = decoder.norm(x, layer + ".input_layernorm");
    y = decoder.attention(y, layer + ".self_attn", attention);
    x = graph.add(x, graph.scale(y, block_factor));

    y = decoder.norm(x, layer + ".post_attention_layernorm");
    y = Mixture(graph, weights, layer, mixture)(y);
    x = graph.add(x, graph.scale(y, block_factor));
  }
  decoder.logits(x, {}, 1 / logits_divisor);
  return decoder.finish();
}

}  // namespace

extern const Family kGraniteMoe = {
    .model_type = "granitemoe",
    .defaults = R"({
      "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008,
      "num_hidden_layers": 32, "num_attention_heads": 32, "hidden_act": "silu",
      "max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "embedding_multiplier": 1.0,
      "logits_scaling": 1.0, "residual_multiplier": 1.0, "attention_multiplier": 1.0,
      "num_local_experts": 8, "num_experts_per_tok": 2})",
    .build = build,
};

}  // namespace tare
