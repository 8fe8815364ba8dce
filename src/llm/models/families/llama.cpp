// Llama 1 to 3, and the many models of its shape, such as SmolLM2 and TinyLlama.
#include "llm/models/families/llama.h"

namespace tare {

Model build_llama(const Config& config, WeightStore& weights, const LlamaOptions& options) {
  Decoder decoder(config, weights);
  TokenGraph& graph = decoder.graph();
  Rope rope = read_rope(config, decoder.sizes().head_size, options.rope);
  const MlpBlock mlp{read_activation(config, "hidden_act"), options.mlp_bias,
                     options.attention.is_fused};
  AttentionBlock attention = options.attention;

  Value x = decoder.with_images(decoder.embed());
  const Value rope_table = decoder.rope_table(rope);
  if (options.query_growth != 0) {
    rope.scaling.growth = options.query_growth;
    rope.scaling.growth_period = options.growth_period;
    attention.query_table = decoder.rope_table(rope);
  }
  for (int i = 0; i < decoder.sizes().layers; ++i) {
    const std::string layer = layer_name(i);
    attention.window = options.windows.empty() ? 0 : options.windows[i];
    attention.rope_table.reset();
    if (options.rotates.empty() || options.rotates[i] != 0) attention.rope_table = rope_table;

    Value y = decoder.norm(x, layer + ".input_layernorm");
    x = graph.add(x, decoder.attention(y, layer + ".self_attn", attention));

    y = decoder.norm(x, layer + ".post_attention_layernorm");
    const MixtureBlock* mixture = options.mixture ? options.mixture(i) : nullptr;
    x = mixture != nullptr ? add_mixture(decoder, weights, x, y, layer, *mixture)
                           : graph.add(x, decoder.mlp(y, layer + ".mlp", mlp));
    x = decoder.with_images(x, 1 + i);
  }
  decoder.logits(x);
  return decoder.finish();
}

namespace {

Model build_plain_llama(const Config& config, WeightStore& weights) {
  const bool bias = config.flag("attention_bias");
  return build_llama(config, weights,
                     {.attention = {.input_bias = bias, .output_bias = bias},
                      .mlp_bias = config.flag("mlp_bias")});
}

}  // namespace

extern const Family kLlama = {
    .model_type = "llama",
    .defaults = R"({
      "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008,
      "num_hidden_layers": 32, "num_attention_heads": 32, "hidden_act": "silu",
      "max_position_embeddings": 2048, "rms_norm_eps": 1e-6})",
    .build = build_plain_llama,
};

}  // namespace tare
