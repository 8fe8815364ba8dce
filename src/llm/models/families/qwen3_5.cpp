// Qwen3.5, dense and MoE: Gated DeltaNet in most layers, and in the others Qwen3's attention, with
// a gate on its result and a part of each head rotated. For text, its three axes of rope are alike.
#include <set>

#include "llm/models/family.h"
#include "llm/models/mixture.h"
#include "llm/models/recurrent.h"

namespace tare {
namespace {

/// Adds to `x` what the second half of a layer makes of `y`, its norm.
using FeedForward = std::function<Value(Value x, Value y, const std::string& layer)>;

/// Each head of q_proj is followed by its gate.
Value gated_attention(Decoder& decoder, Value x, const std::string& name,
                      const AttentionBlock& block) {
  const Sizes& sizes = decoder.sizes();
  const int size = sizes.head_size;
  const bool bias = block.input_bias;
  const std::vector<Value> parts =
      decoder.linear_parts(x, name + ".q_proj", {{"q", size}, {"gate", size}}, bias, sizes.heads);
  const Value keys = decoder.linear(x, name + ".k_proj", sizes.kv_heads * size, bias);
  const Value values = decoder.linear(x, name + ".v_proj", sizes.kv_heads * size, bias);
  const Value attended = decoder.attend(parts[0], keys, values, name, block);
  Graph& graph = decoder.graph();
  const Value gated = graph.multiply(graph.activate(parts[1], Activation::kSigmoid), attended);
  return decoder.linear(gated, name + ".o_proj", sizes.hidden, bias);
}

Model build_qwen3_5_layers(const Config& config, WeightStore& weights, Decoder& decoder,
                           const FeedForward& feed_forward) {
  const std::vector<bool> attends = read_attending(config, decoder.sizes().layers);
  const GatedDeltaBlock recurrence = read_gated_delta(config);
  const Rope rope = read_rope(config, decoder.sizes().head_size, {.may_be_partial = true});
  AttentionBlock attention{.input_bias = config.flag("attention_bias"), .head_norms = true};

  Value x = decoder.with_images(decoder.embed());
  attention.rope_table = decoder.rope_table(rope);
  for (int i = 0; i < decoder.sizes().layers; ++i) {
    const std::string layer = layer_name(i);

    Value y = decoder.norm(x, layer + ".input_layernorm");
    y = attends[i] ? gated_attention(decoder, y, layer + ".self_attn", attention)
                   : gated_delta(decoder, weights, y, layer + ".linear_attn", recurrence);
    x = decoder.graph().add(x, y);

    x = feed_forward(x, decoder.norm(x, layer + ".post_attention_layernorm"), layer);
  }
  decoder.logits(x);
  return decoder.finish();
}

Model build_qwen3_5(const Config& config, WeightStore& weights) {
  Decoder decoder(config, weights, 1);
  const MlpBlock mlp{read_activation(config, "hidden_act")};
  return build_qwen3_5_layers(config, weights, decoder,
                              [&](Value x, Value y, const std::string& layer) {
                                return decoder.graph().add(x, decoder.mlp(y, layer + ".mlp", mlp));
                              });
}

/// Beside its chosen experts, each token has a shared one, whose weight is a sigmoid.
/// Qwen3-Next has the options of Qwen3-MoE too, which Qwen3.5 ignores.
template <bool IsNext>
Model build_moe(const Config& config, WeightStore& weights) {
  Decoder decoder(config, weights, 1);
  TokenGraph& graph = decoder.graph();
  MixtureBlock mixture = read_mixture(config, "num_experts", "moe_intermediate_size");
  mixture.routing.rule.normalises = !IsNext || config.flag("norm_topk_prob");
  std::set<std::string> dense_layers;
  for (int i = 0; IsNext && i < decoder.sizes().layers; ++i) {
    if (!has_experts(config, i)) dense_layers.insert(layer_name(i));
  }
  mixture.shared_size = config.integer("shared_expert_intermediate_size", {1, 1 << 20});
  mixture.gates_shared = true;
  return build_qwen3_5_layers(
      config, weights, decoder, [&](Value x, Value y, const std::string& layer) {
        if (dense_layers.contains(layer)) {
          return graph.add(x, decoder.mlp(y, layer + ".mlp", {mixture.activation}));
        }
        return add_mixture(decoder, weights, x, y, layer, mixture);
      });
}

}  // namespace

extern const Family kQwen35 = {
    .model_type = "qwen3_5_text",
    .multimodal_type = "qwen3_5",
    .defaults = R"({
      "vocab_size": 248320, "hidden_size": 4096, "intermediate_size": 12288,
      "num_hidden_layers": 32, "num_attention_heads": 16, "num_key_value_heads": 4,
      "head_dim": 256, "hidden_act": "silu", "max_position_embeddings": 32768,
      "rms_norm_eps": 1e-6, "partial_rotary_factor": 0.25, "full_attention_interval": 4,
      "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
      "linear_num_key_heads": 16, "linear_num_value_heads": 32})",
    .build = build_qwen3_5,
};

// It has no use for intermediate_size, which every Decoder reads.
extern const Family kQwen35Moe = {
    .model_type = "qwen3_5_moe_text",
    .multimodal_type = "qwen3_5_moe",
    .defaults = R"({
      "vocab_size": 248320, "hidden_size": 2048, "intermediate_size": 1,
      "num_hidden_layers": 40, "num_attention_heads": 16, "num_key_value_heads": 2,
      "head_dim": 256, "hidden_act": "silu", "max_position_embeddings": 32768,
      "rms_norm_eps": 1e-6, "partial_rotary_factor": 0.25, "full_attention_interval": 4,
      "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
      "linear_num_key_heads": 16, "linear_num_value_heads": 32, "moe_intermediate_size": 512,
      "shared_expert_intermediate_size": 512, "num_experts": 256, "num_experts_per_tok": 8})",
    .build = build_moe<false>,
};

// The forerunner of Qwen3.5's MoE.
extern const Family kQwen3Next = {
    .model_type = "qwen3_next",
    .defaults = R"({
      "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 5632,
      "num_hidden_layers": 48, "num_attention_heads": 16, "num_key_value_heads": 2,
      "head_dim": 256, "hidden_act": "silu", "max_position_embeddings": 32768,
      "rms_norm_eps": 1e-6, "partial_rotary_factor": 0.25, "full_attention_interval": 4,
      "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
      "linear_num_key_heads": 16, "linear_num_value_heads": 32, "moe_intermediate_size": 512,
      "shared_expert_intermediate_size": 512, "num_experts": 512, "num_experts_per_tok": 10,
      "norm_topk_prob": true, "decoder_sparse_step": 1})",
    .build = build_moe<true>,
};

}  // namespace tare
