#include "llm/ops/experts.h"

#include <utility>

#include "core/error.h"
#include "core/slices.h"
#include "llm/ops/token_graph.h"

namespace tare {
namespace {

/// Pads each expert by repeating its last row: zeros would make the stack look pruned.
TensorSource stack_experts(std::string name, std::vector<TensorSource> experts) {
  const TensorSource first = experts[0];
  require_matrix(first);
  const auto rows = static_cast<int>(first.shape[0]);
  const int padded = round_up(rows, kExpertRowMultiple);
  // Fusion may interleave two stacks.
  if (padded * std::ssize(experts) > kMaxMatrixSide / 2) {
    fail("{} has {} experts of {} rows, but the limit is {} rows in all", name, experts.size(),
         rows, kMaxMatrixSide / 2);
  }
  std::vector<int> order;
  for (int i = 0; i < std::ssize(experts); ++i) {
    const TensorSource& expert = experts[i];
    if (expert.shape != first.shape || expert.dtype != first.dtype ||
        expert.encoding != first.encoding) {
      fail("{} differs from {} in shape, type or format, but a layer's experts must be alike",
           expert.name, first.name);
    }
    for (int row = 0; padded != rows && row < padded; ++row) {
      order.push_back(i * rows + std::min(row, rows - 1));
    }
  }
  TensorSource all = stack_rows(std::move(experts));
  if (padded != rows) return select_rows(std::move(all), std::move(order), std::move(name));
  const int64_t count = all.shape[0];
  return slice_rows(std::move(all), 0, count, std::move(name));
}

}  // namespace

Value TokenGraph::route(Value scores, RoutingOptions options) {
  const int experts = width(scores);
  if (experts > kMaxExperts || options.chosen < 1 || options.chosen > experts) {
    fail("cannot choose {} of {} experts; expected at least 1 of at most {}", options.chosen,
         experts, kMaxExperts);
  }
  if (!options.per_expert.empty() && std::ssize(options.per_expert) != experts) {
    fail("{} experts cannot have {} scales or biases", experts, options.per_expert.size());
  }
  const RoutingRule& rule = options.rule;
  if (rule.groups < 1 || experts % rule.groups != 0 ||
      experts / rule.groups * rule.chosen_groups < options.chosen) {
    fail("cannot choose {} of {} experts from {} of {} equal groups", options.chosen, experts,
         rule.chosen_groups, rule.groups);
  }
  return append(
      {op::TopK{rule}, {scores}, {{{2 * options.chosen}}}, {}, std::move(options.per_expert)});
}

Value TokenGraph::head_linear(Value x, std::string name, std::vector<TensorSource> matrices) {
  const int heads = static_cast<int>(matrices.size());
  if (!every_head_ || width(*every_head_) != 2 * heads) {
    std::vector<float> topk(size_t{2} * heads, 1);
    std::iota(topk.begin(), topk.begin() + heads, 0);
    // A constant has no rows of its own.
    every_head_ = scale(append({op::Constant{}, {}, {{{2 * heads}}}, {}, std::move(topk)}), 1);
  }
  return expert_linear(x, *every_head_, std::move(name), std::move(matrices));
}

Value TokenGraph::expert_linear(Value x, Value topk, std::string name,
                                std::vector<TensorSource> experts) {
  const int count = static_cast<int>(experts.size());
  const int chosen = width(topk) / 2;
  if (count > kMaxExperts || chosen < 1 || chosen > count) {
    fail("{} has {} experts; expected {} to {}", name, count, std::max(chosen, 1), kMaxExperts);
  }
  op::ExpertLinear op{.experts = {0, count}, .total = count, .is_per_head = topk == every_head_};
  for (const TensorSource& expert : experts) op.expert_names.push_back(expert.name);
  const std::vector<int64_t> shape = experts[0].shape;
  TensorSource stack = stack_experts(std::move(name), std::move(experts));
  if (shape[1] != width(x)) {
    fail("{} has {} columns, but its input has {}", stack.name, shape[1], width(x));
  }
  return append(
      {std::move(op), {x, topk}, {{{chosen, static_cast<int>(shape[0])}}}, std::move(stack)});
}

Value TokenGraph::add_expert_bias(Value x, Value topk, const TensorSource& biases) {
  return append({op::ExpertBias{}, {x, topk}, {type(x)}, {}, read_floats(biases)});
}

Value TokenGraph::clamped_gate(Value x, op::ClampedGate gate) {
  return append({gate, {x}, {type(x).with_width(width(x) / 2)}});
}

Value TokenGraph::combine(Value x, Value topk) {
  return append({op::Combine{}, {x, topk}, {{{width(x)}}}});
}

std::set<std::string> routers_in(const std::vector<Node>& nodes) {
  std::set<std::string> names;
  for (const Node& node : nodes) {
    if (!node.is<op::TopK>()) continue;
    const Node* scores = &nodes[node.inputs[0].node];
    if (scores->is<op::Map>()) scores = &nodes[scores->inputs[0].node];  // It adds a bias.
    if (scores->matrix) names.insert(scores->matrix->name);
  }
  return names;
}

void keep_experts(Node& node, ExpertRange kept) {
  if (auto* combine = node.op.as<op::Combine>()) combine->experts = kept;
  auto* matmul = node.op.as<op::ExpertLinear>();
  if (matmul == nullptr) return;
  const ExpertRange had = matmul->experts;
  const int skipped = kept.first - had.first;
  const int end = kept.first + kept.count;
  if (skipped < 0 || kept.count < 1 || skipped + kept.count > had.count) {
    fail("{} has no experts from {} up to {}", node.matrix->name, kept.first, end);
  }
  const int64_t rows = node.matrix->shape[0] / had.count;
  node.matrix = slice_rows(*node.matrix, skipped * rows, kept.count * rows,
                           fmt::format("{}[{}:{}]", node.matrix->name, kept.first, end));
  matmul->experts = kept;
}

}  // namespace tare
