// Granite: Llama with constant factors on the embedding, the scores of attention, each block's
// result and the logits. Its kinds add experts, an MLP beside those, and layers of Mamba-2.
#include <algorithm>

#include "llm/models/family.h"
#include "llm/models/mixture.h"
#include "llm/models/recurrent.h"

namespace tare {
namespace {

enum class GraniteKind : uint8_t { kDense, kMoe, kMoeShared, kMoeHybrid };

/// GGUF holds it as an ordinary MLP.
Value shared_mlp(Decoder& decoder, const WeightStore& weights, Value x, const std::string& layer,
                 const MlpBlock& block) {
  if (weights.contains(layer + ".mlp.down_proj.weight"))
    return decoder.mlp(x, layer + ".mlp", block);
  const std::string name = layer + ".shared_mlp";
  const std::vector<Value> in =
      decoder.linear_parts(x, name + ".input_linear", {{"gate", block.size}, {"up", block.size}});
  x = decoder.graph().multiply(decoder.graph().activate(in[0], block.activation), in[1]);
  return decoder.linear(x, name + ".output_linear", decoder.sizes().hidden);
}

Model build_granite(const Config& config, WeightStore& weights, GraniteKind kind) {
  Decoder decoder(config, weights);
  TokenGraph& graph = decoder.graph();
  const Sizes& sizes = decoder.sizes();
  const bool is_dense = kind == GraniteKind::kDense;
  const bool is_hybrid = kind == GraniteKind::kMoeHybrid;
  const auto factor = [&](std::string_view key) {
    return static_cast<float>(config.find_number(key, {1e-9, 1e9}).value_or(1));
  };
  const float embedding_factor = factor("embedding_multiplier");
  const float block_factor = factor("residual_multiplier");
  const float logits_divisor = factor("logits_scaling");
  const bool bias = config.flag("attention_bias");
  AttentionBlock attention{
      .scale = factor("attention_multiplier"), .input_bias = bias, .output_bias = bias};
  std::optional<Rope> rope;
  if (!is_hybrid || config.find_text("position_embedding_type") == "rope") {
    rope = read_rope(config, sizes.head_size);
  }
  const std::vector<bool> attends =
      is_hybrid ? read_attending(config, sizes.layers) : std::vector(sizes.layers, true);
  const MambaBlock recurrence =
      std::ranges::count(attends, false) > 0 ? read_mamba(config, sizes.hidden) : MambaBlock{};

  MlpBlock mlp{read_activation(config, "hidden_act"), is_dense && config.flag("mlp_bias")};
  if (kind >= GraniteKind::kMoeShared) {
    mlp.size = config.find_integer("shared_intermediate_size", {is_hybrid ? 1 : 0, 1 << 20})
                   .value_or(is_hybrid ? 1024 : 0);
  }
  std::optional<MixtureBlock> mixture;
  if (!is_dense && !(is_hybrid && config.equals("num_local_experts", "0"))) {
    mixture = read_mixture(config, "num_local_experts", "intermediate_size");
    mixture->usual_names = {"block_sparse_moe.router.layer.weight",
                            "block_sparse_moe.input_linear.weight", "",
                            "block_sparse_moe.output_linear.weight"};
  }

  Value x = graph.scale(decoder.embed(), embedding_factor);
  const auto add = [&](Value result) { x = graph.add(x, graph.scale(result, block_factor)); };
  if (rope) attention.rope_table = decoder.rope_table(*rope);
  for (int i = 0; i < sizes.layers; ++i) {
    const std::string layer = layer_name(i);

    Value y = decoder.norm(x, layer + ".input_layernorm");
    add(attends[i] ? decoder.attention(y, layer + ".self_attn", attention)
                   : mamba(decoder, weights, y, layer + ".mamba", recurrence));

    y = decoder.norm(x, layer + ".post_attention_layernorm");
    if (is_dense) add(decoder.mlp(y, layer + ".mlp", mlp));
    if (mlp.size > 0) add(shared_mlp(decoder, weights, y, layer, mlp));
    if (mixture) add(Mixture(graph, weights, layer, *mixture)(y));
  }
  decoder.logits(x, {}, 1 / logits_divisor);
  return decoder.finish();
}

/// The kinds have the same defaults, but for the size of the shared MLP.
template <GraniteKind Kind>
constexpr Family granite_family(std::string_view model_type) {
  return {.model_type = model_type,
          .defaults = R"({
      "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008,
      "num_hidden_layers": 32, "num_attention_heads": 32, "hidden_act": "silu",
      "max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "num_local_experts": 8,
      "num_experts_per_tok": 2, "mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256,
      "mamba_d_head": "auto", "mamba_d_conv": 4, "mamba_expand": 2, "mamba_conv_bias": true})",
          .build = [](const Config& config, WeightStore& weights) {
            return build_granite(config, weights, Kind);
          }};
}

}  // namespace

extern constexpr Family kGranite = granite_family<GraniteKind::kDense>("granite");
extern constexpr Family kGraniteMoe = granite_family<GraniteKind::kMoe>("granitemoe");
extern constexpr Family kGraniteMoeShared =
    granite_family<GraniteKind::kMoeShared>("granitemoeshared");
extern constexpr Family kGraniteMoeHybrid =
    granite_family<GraniteKind::kMoeHybrid>("granitemoehybrid");

}  // namespace tare
