// gpt-oss: attention with sinks, a window in every other layer, and experts that have biases and a
// clamped SwiGLU.
#include "layouts/recode.h"
#include "llm/models/family.h"
#include "llm/models/mixture.h"

namespace tare {
namespace {

/// One projection of every chosen expert. Unless they are quantised, the matrices are transposed.
Value project_experts(TokenGraph& graph, WeightStore& weights, Value x, Value topk,
                      const std::string& name, int experts, int outputs) {
  const int inputs = graph.width(x);
  std::vector<TensorSource> matrices;
  if (weights.contains(part_name(name, 0))) {
    matrices = weights.get_stack({name, {experts, outputs, inputs}});
  } else {
    matrices = weights.get_stack({name, {experts, inputs, outputs}});
    for (TensorSource& matrix : matrices) matrix = transposed(std::move(matrix));
  }
  x = graph.expert_linear(x, topk, name, std::move(matrices));
  return graph.add_expert_bias(x, topk, weights.get({name + "_bias", {experts, outputs}}));
}

Model build_gpt_oss(const Config& config, WeightStore& weights) {
  Decoder decoder(config, weights);
  TokenGraph& graph = decoder.graph();
  const Rope rope = read_rope(config, decoder.sizes().head_size);
  const auto slides = [](int layer) { return layer % 2 == 0; };
  const std::vector<int> windows = read_windows(config, read_window(config), slides);
  const MixtureBlock mixture = read_mixture(config, "num_local_experts", "intermediate_size");
  const op::ClampedGate gate{static_cast<float>(config.number("swiglu_alpha", {0, 1e9})),
                             static_cast<float>(config.number("swiglu_limit", {0, 1e9}))};
  const bool bias = config.flag("attention_bias");
  AttentionBlock attention{.input_bias = bias, .output_bias = bias, .has_sinks = true};

  Value x = decoder.embed();
  attention.rope_table = decoder.rope_table(rope);
  for (int i = 0; i < decoder.sizes().layers; ++i) {
    const std::string layer = layer_name(i);
    attention.window = windows[i];
    Value y = decoder.norm(x, layer + ".input_layernorm");
    x = graph.add(x, decoder.attention(y, layer + ".self_attn", attention));

    y = decoder.norm(x, layer + ".post_attention_layernorm");
    const Value scores = decoder.linear(y, layer + ".mlp.router", mixture.experts, /*bias=*/true);
    const Value topk = graph.route(scores, mixture.routing);
    const std::string experts = layer + ".mlp.experts.";
    y = project_experts(graph, weights, y, topk, experts + "gate_up_proj", mixture.experts,
                        2 * mixture.intermediate);
    y = project_experts(graph, weights, graph.clamped_gate(y, gate), topk, experts + "down_proj",
                        mixture.experts, graph.width(x));
    x = graph.add(x, graph.combine(y, topk));
  }
  decoder.logits(x);
  return decoder.finish();
}

}  // namespace

extern const Family kGptOss = {
    .model_type = "gpt_oss",
    .defaults = R"({
      "vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880,
      "num_hidden_layers": 36, "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64,
      "hidden_act": "silu", "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
      "sliding_window": 128, "attention_bias": true, "num_local_experts": 128,
      "num_experts_per_tok": 4, "swiglu_alpha": 1.702, "swiglu_limit": 7, "rope_theta": 150000,
      "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": false,
                          "original_max_position_embeddings": 4096}})",
    .build = build_gpt_oss,
};

}  // namespace tare
