#include "graph/token_graph.h"

#include <utility>

#include "core/error.h"

namespace tare {

Value TokenGraph::embed(TensorSource table) {
  require_matrix(table);
  const auto columns = static_cast<int>(table.shape[1]);
  return append({op::Embed{std::move(table)}, {}, columns});
}

Value TokenGraph::rotations(std::vector<float> frequencies, float amplitude) {
  const int64_t size = 2 * std::ssize(frequencies);
  if (size == 0 || size > kMaxHeadSize) {
    fail("cannot rotate heads of {}; expected 2 to {}", size, kMaxHeadSize);
  }
  return append({op::Rotations{std::move(frequencies), amplitude}, {}, static_cast<int>(size)});
}

Value TokenGraph::rotate(Value x, Value rotations) {
  if (width(x) % width(rotations) != 0) {
    fail("cannot rotate a width of {} in heads of {}", width(x), width(rotations));
  }
  return append({op::Groups{width(rotations)}, {x, rotations}, width(x)});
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

Value TokenGraph::keep_outputs(Value x) {
  if (at(x).outputs_only) return x;
  return append({op::KeepOutputs{}, {x}, width(x), DType::kF32, true});
}

}  // namespace tare
