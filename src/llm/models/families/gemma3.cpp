// Gemma 3's text model: a norm before and after each block, and runs of local layers, which have a
// window and a rope of their own, between global ones. Gemma 2 has one rope, and caps its scores
// where Gemma 3 normalises its heads.
#include <cmath>

#include "llm/models/decoder.h"
#include "llm/models/family.h"

namespace tare {
namespace {

struct Ropes {
  Rope local;
  Rope global;
};

Ropes read_ropes(const Config& config, int head_size) {
  const Config by_layer_type = ropes_by_layer_type(config);
  const Config local = by_layer_type.child("sliding_attention");
  const Config global =
      config.child("rope_scaling").with_defaults(by_layer_type.child("full_attention"));
  return {read_rope(config, local, config.number("rope_local_base_freq", kRopeThetas), head_size),
          read_rope(config, global, config.number("rope_theta", kRopeThetas), head_size)};
}

template <int Version>
Model build_gemma(const Config& config, WeightStore& weights) {
  if (config.flag("use_bidirectional_attention")) {
    config.refuse("use_bidirectional_attention", "only causal attention works");
  }
  if (Version == 3 && config.has("attn_logit_softcapping")) {
    config.refuse("attn_logit_softcapping", "Gemma 3 does not cap attention scores");
  }
  Decoder decoder(config, weights, /*norm_offset=*/1);
  Graph& graph = decoder.graph();
  const int size = decoder.sizes().head_size;
  const Ropes ropes = Version == 2 ? Ropes{read_rope(config, size), read_rope(config, size)}
                                   : read_ropes(config, size);
  const std::vector<int> windows = read_windows(config, read_window(config), [&](int layer) {
    return (layer + 1) % config.integer("sliding_window_pattern", {1, kMaxLayers}) != 0;
  });
  const std::optional<double> cap = read_logit_cap(config);
  const MlpBlock mlp{read_activation(config, "hidden_activation")};
  const bool bias = config.flag("attention_bias");
  AttentionBlock attention{
      .scale = 1 / std::sqrt(config.number("query_pre_attn_scalar", {1e-6, 1e9})),
      .input_bias = bias,
      .output_bias = bias,
      .head_norms = Version == 3,
      .cap = config.find_number("attn_logit_softcapping", {1e-6, 1e9}).value_or(0),
  };

  Value x = graph.scale(decoder.embed(), std::sqrt(static_cast<float>(decoder.sizes().hidden)));
  x = decoder.with_images(x);
  const Value local = decoder.rope_table(ropes.local);
  const Value global = decoder.rope_table(ropes.global);
  for (int i = 0; i < decoder.sizes().layers; ++i) {
    const std::string layer = layer_name(i);
    attention.window = windows[i];
    attention.rope_table = windows[i] != 0 ? local : global;

    Value y = decoder.norm(x, layer + ".input_layernorm");
    y = decoder.attention(y, layer + ".self_attn", attention);
    x = graph.add(x, decoder.norm(y, layer + ".post_attention_layernorm"));

    y = decoder.norm(x, layer + ".pre_feedforward_layernorm");
    y = decoder.mlp(y, layer + ".mlp", mlp);
    x = graph.add(x, decoder.norm(y, layer + ".post_feedforward_layernorm"));
  }
  decoder.logits(x, cap);
  return decoder.finish();
}

}  // namespace

extern const Family kGemma2 = {
    .model_type = "gemma2",
    .defaults = R"({
      "vocab_size": 256000, "hidden_size": 2304, "intermediate_size": 9216,
      "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4,
      "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 8192,
      "rms_norm_eps": 1e-6, "tie_word_embeddings": true, "query_pre_attn_scalar": 256,
      "sliding_window": 4096, "sliding_window_pattern": 2, "final_logit_softcapping": 30,
      "attn_logit_softcapping": 50})",
    .build = build_gemma<2>,
};

extern const Family kGemma3 = {
    .model_type = "gemma3_text",
    .multimodal_type = "gemma3",
    .defaults = R"({
      "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216,
      "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4,
      "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh",
      "max_position_embeddings": 131072, "rms_norm_eps": 1e-6, "tie_word_embeddings": true,
      "query_pre_attn_scalar": 256, "sliding_window": 4096, "sliding_window_pattern": 6,
      "rope_theta": 1000000, "rope_local_base_freq": 10000})",
    .build = build_gemma<3>,
};

}  // namespace tare
