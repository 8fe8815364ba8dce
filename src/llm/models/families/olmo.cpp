// OLMo 2 and 3: a norm after each block and none before, and queries and keys that are normalised
// over all heads. Three in four of OLMo 3's layers have a window, and a rope that is never scaled.
#include "llm/models/decoder.h"
#include "llm/models/family.h"

namespace tare {
namespace {

constexpr double kThirdTheta = 500'000;

Model build_olmo_layers(const Config& config, Decoder& decoder, const std::vector<int>& windows,
                        const Rope& local_rope, const Rope& global_rope) {
  TokenGraph& graph = decoder.graph();
  const MlpBlock mlp{read_activation(config, "hidden_act")};
  const bool bias = config.flag("attention_bias");
  AttentionBlock attention{.input_bias = bias, .output_bias = bias, .whole_norms = true};

  Value x = decoder.embed();
  const Value local = decoder.rope_table(local_rope);
  const Value global = decoder.rope_table(global_rope);
  for (int i = 0; i < decoder.sizes().layers; ++i) {
    const std::string layer = layer_name(i);
    attention.window = windows[i];
    attention.rope_table = windows[i] != 0 ? local : global;

    Value y = decoder.attention(x, layer + ".self_attn", attention);
    x = graph.add(x, decoder.norm(y, layer + ".post_attention_layernorm"));

    y = decoder.mlp(x, layer + ".mlp", mlp);
    x = graph.add(x, decoder.norm(y, layer + ".post_feedforward_layernorm"));
  }
  decoder.logits(x);
  return decoder.finish();
}

Model build_olmo2(const Config& config, WeightStore& weights) {
  Decoder decoder(config, weights);
  const Rope rope = read_rope(config, decoder.sizes().head_size);
  return build_olmo_layers(config, decoder, std::vector<int>(decoder.sizes().layers), rope, rope);
}

Model build_olmo3(const Config& config, WeightStore& weights) {
  Decoder decoder(config, weights);
  const int size = decoder.sizes().head_size;
  const Config ropes = ropes_by_layer_type(config);
  const Config global = config.child("rope_scaling").with_defaults(ropes.child("full_attention"));
  const double theta = config.find_number("rope_theta", kRopeThetas).value_or(kThirdTheta);
  const auto slides = [](int layer) { return layer % 4 != 3; };
  return build_olmo_layers(config, decoder, read_windows(config, read_window(config), slides),
                           read_rope(config, ropes.child("sliding_attention"), kThirdTheta, size),
                           read_rope(config, global, theta, size));
}

constexpr std::string_view kOlmoDefaults = R"({
  "vocab_size": 50304, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
  "num_attention_heads": 32, "hidden_act": "silu", "max_position_embeddings": 2048,
  "rms_norm_eps": 1e-5, "sliding_window": 4096})";

}  // namespace

extern const Family kOlmo2 = {
    .model_type = "olmo2", .defaults = kOlmoDefaults, .build = build_olmo2};
extern const Family kOlmo3 = {
    .model_type = "olmo3", .defaults = kOlmoDefaults, .build = build_olmo3};

}  // namespace tare
