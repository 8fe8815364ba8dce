#include "llm/models/latent_attention.h"

#include <cmath>

#include "layouts/recode.h"

namespace tare {
namespace {

/// For each head, the transpose of the matrix that makes a key of a latent, and that which makes a
/// value. transformers has them all in one matrix, and GGUF in two stacks.
auto head_matrices(WeightStore& weights, const std::string& name, int64_t heads,
                   const LatentBlock& block) {
  if (weights.contains(name + ".k_b_proj")) {
    return std::pair(
        weights.get_stack({name + ".k_b_proj", {heads, block.rank, block.plain_size}}),
        weights.get_stack({name + ".v_b_proj", {heads, block.value_size, block.rank}}));
  }
  const int rows = block.plain_size + block.value_size;
  const TensorSource all = weights.get({name + ".kv_b_proj.weight", {heads * rows, block.rank}});
  std::vector<TensorSource> keys;
  std::vector<TensorSource> values;
  for (int64_t first = 0; first < heads * rows; first += rows) {
    keys.push_back(transposed(slice_rows(all, first, block.plain_size, all.name)));
    values.push_back(slice_rows(all, first + block.plain_size, block.value_size, all.name));
  }
  return std::pair(keys, values);
}

}  // namespace

LatentBlock read_latent_attention(const Config& config) {
  const int turned = read_head_size(config, "qk_rope_head_dim", 0);
  const int plain = config.integer("qk_nope_head_dim", {1, kMaxHeadSize});
  double scale = 1 / std::sqrt(plain + turned);
  const Config rope = rope_parameters(config);
  if (const double weight = rope.find_number("mscale_all_dim", {0, 1e9}).value_or(0); weight != 0) {
    scale *= std::pow(yarn_growth(rope.number("factor", {0, 1e9}), weight), 2);
  }
  return {.query_rank = config.find_integer("q_lora_rank", {1, 1 << 16}).value_or(0),
          .rank = config.integer("kv_lora_rank", {1, kMaxLatentSize - turned}),
          .plain_size = plain,
          .turned_size = turned,
          .value_size = config.integer("v_head_dim", {1, kMaxHeadSize}),
          .scale = scale,
          .is_interleaved = config.find_flag("rope_interleave").value_or(true),
          .bias = config.flag("attention_bias")};
}

Value latent_attention(Decoder& decoder, WeightStore& weights, Value x, Value rope_table,
                       const std::string& name, const LatentBlock& block) {
  TokenGraph& graph = decoder.graph();
  const int heads = decoder.sizes().heads;
  // These norms do not take the model's epsilon.
  const auto norm = [&](Value y, const char* module) {
    return graph.rms_norm(y, weights.get({name + module, {graph.width(y)}, 1}), {1e-6F});
  };
  const Part turned{"rope", block.turned_size, block.turned_size,
                    block.is_interleaved ? block.turned_size : 0};

  Value source = x;
  if (block.query_rank > 0) {
    source = norm(decoder.linear(x, name + ".q_a_proj", block.query_rank, block.bias),
                  ".q_a_layernorm.weight");
  }
  const std::vector<Value> queries =
      decoder.linear_parts(source, name + (block.query_rank > 0 ? ".q_b_proj" : ".q_proj"),
                           {{"plain", block.plain_size}, turned}, false, heads);
  const std::vector<Value> keys = decoder.linear_parts(
      x, name + ".kv_a_proj_with_mqa", {{"latent", block.rank}, turned}, block.bias);

  auto [to_latents, to_values] = head_matrices(weights, name, heads, block);
  const int size = round_up(block.rank + block.turned_size, 64);
  const Value normalised = norm(keys[0], ".kv_a_layernorm.weight");
  const Value turned_key = graph.rope(keys[1], rope_table);
  const Value turned_queries = graph.rope(queries[1], rope_table);
  Value y = graph.join_heads({queries[0]}, heads, {heads, block.plain_size});
  y = graph.head_linear(y, name + ".keys", std::move(to_latents));
  y = graph.join_heads({y, turned_queries}, heads, {heads * size});
  y = graph.latent_attention(
      y, graph.join_heads({normalised, turned_key}, 1, {size}),
      {.head_size = size, .scale = static_cast<float>(block.scale), .cache_type = decoder.dtype()});
  y = graph.join_heads({y}, heads, {heads, block.rank});
  y = graph.head_linear(y, name + ".values", std::move(to_values));
  y = graph.join_heads({y}, heads, {heads * block.value_size});
  return decoder.linear(y, name + ".o_proj", graph.width(x), block.bias);
}

}  // namespace tare
