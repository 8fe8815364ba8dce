#include "llm/ops/token_graph.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "llm/ops/image_ops.h"

namespace tare {

Value TokenGraph::embed(TensorSource table, op::Embed lookup) {
  require_matrix(table);
  const auto columns = static_cast<int>(table.shape[1]);
  return append({lookup, {}, {{{columns}}}, std::move(table)});
}

Value TokenGraph::image_features(Value x, int part) {
  return append({op::ImageFeatures{part}, {x}, {type(x)}});
}

Value TokenGraph::rope_table(std::vector<float> frequencies, RopeScaling scaling,
                             RopeSections sections) {
  const int64_t size = (scaling.has_two_sets() ? 1 : 2) * std::ssize(frequencies);
  if (size == 0 || size > kMaxHeadSize) {
    fail("cannot rotate heads of {}; expected 2 to {}", size, kMaxHeadSize);
  }
  if (const RopeScaling other = changing_rope(); scaling.short_context > 0 &&
                                                 other.short_context > 0 &&
                                                 (scaling.short_context != other.short_context ||
                                                  scaling.has_two_sets() != other.has_two_sets())) {
    fail("all ropes of a model must change in one way, and at the same length");
  }
  return append({op::RopeTable{scaling, sections},
                 {},
                 {{{static_cast<int>(size)}}},
                 {},
                 std::move(frequencies)});
}

Value TokenGraph::rope(Value x, Value rope_table, int head_size) {
  if (head_size == 0) head_size = width(rope_table);
  if (head_size < width(rope_table) || head_size > kMaxHeadSize || width(x) % head_size != 0) {
    fail("cannot rotate {} of each {} elements in a width of {}", width(rope_table), head_size,
         width(x));
  }
  return append({op::Rope{head_size}, {x, rope_table}, {type(x)}});
}

Value TokenGraph::attention(Value queries, Value keys, Value values,
                            const AttentionOptions& options) {
  const int size = options.head_size;
  if (size < 1 || size > kMaxHeadSize) {
    fail("attention has heads of {}; expected 1 to {}", size, kMaxHeadSize);
  }
  if (width(keys) % size != 0 || width(values) != width(keys) ||
      width(queries) % width(keys) != 0) {
    fail("attention cannot group queries of width {}, keys of {} and values of {} in heads of {}",
         width(queries), width(keys), width(values), size);
  }
  if (!options.sinks.empty() && std::ssize(options.sinks) != width(queries) / size) {
    fail("{} heads cannot have {} sinks", width(queries) / size, options.sinks.size());
  }
  return attend(queries, keys, values, options, false);
}

Value TokenGraph::latent_attention(Value queries, Value latents, const AttentionOptions& options) {
  const int size = width(latents);
  if (size != options.head_size || size % 64 != 0 || size > kMaxLatentSize ||
      width(queries) % size != 0) {
    fail("attention has latents of {}; expected a multiple of 64 up to {}", size, kMaxLatentSize);
  }
  const std::vector<Value> halves = split(latents, {size / 2, size / 2});
  return attend(queries, halves[0], halves[1], options, true);
}

Value TokenGraph::attend(Value queries, Value keys, Value values, const AttentionOptions& options,
                         bool is_latent) {
  const int size = is_latent ? width(keys) : options.head_size;
  if (!(options.scale > 0) || options.window < 0 || !is_computable(options.cache_type)) {
    fail("attention needs a positive scale, a window from 0 up, and a BF16, F16 or F32 cache");
  }
  if (type(queries).outputs_only) fail("attention needs every token, not only the outputs");
  const int layer = attention_layers_++;
  const auto store = [&](Value x, kv::Part part) {
    return append({op::CacheWrite{layer, part, size}, {x}, {{shape(x), options.cache_type}}});
  };
  op::Attention attention{layer,       options.scale, options.window, options.is_causal,
                          options.cap, is_latent};
  attention.image_span = options.image_span;
  return append({attention,
                 {queries, store(keys, kv::Part::kKeys), store(values, kv::Part::kValues)},
                 {type(queries)},
                 {},
                 options.sinks});
}

Value TokenGraph::join_heads(std::vector<Value> parts, int heads, std::vector<int> shape) {
  return append({op::JoinHeads{heads}, std::move(parts), {{std::move(shape)}}});
}

Value TokenGraph::attention_like(Value earlier, Value queries) {
  if (width(earlier) != width(queries) || !nodes()[earlier.node].is<op::Attention>()) {
    fail("queries of width {} cannot share the cache of that operation", width(queries));
  }
  Node node = nodes()[earlier.node];
  node.op.as<op::Attention>()->shares_cache = true;
  node.inputs[0] = queries;
  return append(std::move(node));
}

Value TokenGraph::delta(Value mixed, Value strengths, Value decays, Value gates, op::Delta rule,
                        std::vector<float> parameters) {
  const DeltaShape shape = rule.shape;
  if (std::min({shape.key_heads, shape.key_size, shape.value_size, shape.taps}) < 1 ||
      std::max(shape.key_size, shape.value_size) > kMaxDeltaHeadSize || shape.taps > kMaxTaps ||
      shape.value_heads % shape.key_heads != 0) {
    fail("the delta rule needs heads of 1 to {} in equal groups, and 1 to {} taps",
         kMaxDeltaHeadSize, kMaxTaps);
  }
  if (width(mixed) != shape.channels() || width(strengths) != shape.value_heads ||
      width(decays) != shape.value_heads || width(gates) != shape.value_width() ||
      std::ssize(parameters) != shape.parameters()) {
    fail("the inputs or parameters of the delta rule do not fit its shape");
  }
  if (type(mixed).outputs_only) fail("the delta rule needs every token, not only the outputs");
  rule.layer = recurrent_layers_++;
  return append(
      {rule, {mixed, strengths, decays, gates}, {type(gates)}, {}, std::move(parameters)});
}

Value TokenGraph::scale_columns(Value x, std::vector<float> factors) {
  if (std::ssize(factors) != width(x))
    fail("{} factors cannot scale a width of {}", factors.size(), width(x));
  return multiply(x, append({op::Constant{}, {}, {type(x)}, {}, std::move(factors)}));
}

Value TokenGraph::keep_outputs(Value x) {
  if (type(x).outputs_only) return x;
  return append({op::KeepOutputs{}, {x}, {{shape(x), DType::kF32, true}}});
}

Value TokenGraph::pool(Value x, op::Pool pooling) {
  const int columns = width(x) * static_cast<int>(pooling.modes.size());
  return append({std::move(pooling), {x}, {{{columns}, DType::kF32, true}}});
}

RopeScaling TokenGraph::changing_rope() const {
  const auto* table =
      find<op::RopeTable>([](const auto& each) { return each.scaling.short_context > 0; });
  return table != nullptr ? table->scaling : RopeScaling{};
}

}  // namespace tare
