#include "graph/token_graph.h"

#include <algorithm>
#include <utility>

#include "core/error.h"

namespace tare {

Value TokenGraph::embed(TensorSource table) {
  require_matrix(table);
  const auto columns = static_cast<int>(table.shape[1]);
  return append({op::Embed{std::move(table)}, {}, columns});
}

Value TokenGraph::rotations(op::Rotations turns) {
  const int64_t size = (turns.short_context > 0 ? 1 : 2) * std::ssize(turns.frequencies);
  if (size == 0 || size > kMaxHeadSize) {
    fail("cannot rotate heads of {}; expected 2 to {}", size, kMaxHeadSize);
  }
  if (turns.short_context > 0 && short_context() > 0 && turns.short_context != short_context()) {
    fail("all ropes of a model must change at the same length");
  }
  return append({std::move(turns), {}, static_cast<int>(size)});
}

Value TokenGraph::rotate(Value x, Value rotations, int head_size) {
  if (head_size == 0) head_size = width(rotations);
  if (head_size < width(rotations) || head_size > kMaxHeadSize || width(x) % head_size != 0) {
    fail("cannot rotate {} of each {} elements in a width of {}", width(rotations), head_size,
         width(x));
  }
  return append({op::Groups{head_size}, {x, rotations}, width(x)});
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
  if (!(options.scale > 0) || options.window < 0 || !is_computable(options.cache_type)) {
    fail("attention needs a positive scale, a window from 0 up, and a BF16, F16 or F32 cache");
  }
  if (at(queries).outputs_only) fail("attention needs every token, not only the outputs");
  const auto store = [&](Value x, GroupsCall::Target target) {
    return append({op::Groups{.size = size, .target = target}, {x}, width(x), options.cache_type});
  };
  return append({op::Attention{options.scale, options.window},
                 {queries, store(keys, GroupsCall::Target::kKeys),
                  store(values, GroupsCall::Target::kValues)},
                 width(queries)});
}

Value TokenGraph::attention_like(Value earlier, Value queries) {
  Node node = at(earlier);
  if (!std::holds_alternative<op::Attention>(node.op) || node.width != width(queries)) {
    fail("queries of width {} cannot share the cache of that operation", width(queries));
  }
  std::get<op::Attention>(node.op).shares_cache = true;
  node.inputs[0] = queries;
  return append(std::move(node));
}

Value TokenGraph::columns(Value x, int first, int width) {
  if (first < 0 || width < 1 || first > this->width(x) - width) {
    fail("a width of {} has no {} columns from {} on", this->width(x), width, first);
  }
  return append({op::Columns{first}, {x}, width});
}

Value TokenGraph::spread(Value x, int width) {
  if (this->width(x) != 1 || width < 1)
    fail("cannot spread a width of {} to {}", this->width(x), width);
  return append({op::Elementwise{}, {x}, width});
}

Value TokenGraph::delta(Value mixed, Value strengths, Value decays, Value gates, op::Delta rule) {
  const DeltaShape shape = rule.shape;
  if (std::min({shape.key_heads, shape.key_size, shape.value_size, shape.taps}) < 1 ||
      std::max(shape.key_size, shape.value_size) > kMaxDeltaHeadSize || shape.taps > kMaxTaps ||
      shape.value_heads % shape.key_heads != 0) {
    fail("the delta rule needs heads of 1 to {} in equal groups, and 1 to {} taps",
         kMaxDeltaHeadSize, kMaxTaps);
  }
  if (width(mixed) != shape.channels() || width(strengths) != shape.value_heads ||
      width(decays) != shape.value_heads || width(gates) != shape.value_width() ||
      std::ssize(rule.parameters) != shape.parameters()) {
    fail("the inputs or parameters of the delta rule do not fit its shape");
  }
  if (at(mixed).outputs_only) fail("the delta rule needs every token, not only the outputs");
  return append({std::move(rule), {mixed, strengths, decays, gates}, shape.value_width()});
}

Value TokenGraph::keep_outputs(Value x) {
  if (at(x).outputs_only) return x;
  return append({op::KeepOutputs{}, {x}, width(x), DType::kF32, true});
}

int TokenGraph::short_context() const {
  for (const Node& node : nodes()) {
    const auto* turns = std::get_if<op::Rotations>(&node.op);
    if (turns != nullptr && turns->short_context > 0) return turns->short_context;
  }
  return 0;
}

}  // namespace tare
