#include "graph/experts.h"

#include <cmath>
#include <utility>

#include "core/error.h"
#include "core/slices.h"
#include "graph/token_graph.h"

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
  if (!options.expert_scales.empty() && std::ssize(options.expert_scales) != experts) {
    fail("{} experts cannot have {} scales", experts, options.expert_scales.size());
  }
  return append({op::Route{options.normalises, std::move(options.expert_scales)},
                 {scores},
                 2 * options.chosen});
}

Value TokenGraph::expert_linear(Value x, Value choices, std::string name,
                                std::vector<TensorSource> experts) {
  const int count = static_cast<int>(experts.size());
  const int chosen = width(choices) / 2;
  if (count > kMaxExperts || chosen < 1 || chosen > count) {
    fail("{} has {} experts; expected {} to {}", name, count, std::max(chosen, 1), kMaxExperts);
  }
  op::ExpertMatmul op{.experts = {0, count}, .total = count, .chosen = chosen};
  for (const TensorSource& expert : experts) op.expert_names.push_back(expert.name);
  const std::vector<int64_t> shape = experts[0].shape;
  op.weights = stack_experts(std::move(name), std::move(experts));
  if (shape[1] != width(x)) {
    fail("{} has {} columns, but its input has {}", op.weights.name, shape[1], width(x));
  }
  return append({std::move(op), {x, choices}, static_cast<int>(shape[0])});
}

Value TokenGraph::mix(Value x, Value choices) {
  return append({op::Mix{}, {x, choices}, width(x)});
}

std::vector<int> rows_per_token(const std::vector<Node>& nodes) {
  std::vector<int> rows(nodes.size(), 1);
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (const auto* matmul = std::get_if<op::ExpertMatmul>(&nodes[i].op)) {
      rows[i] = matmul->chosen;
    } else if (std::holds_alternative<op::Elementwise>(nodes[i].op)) {
      rows[i] = rows[nodes[i].inputs[0].node];
    }
  }
  return rows;
}

std::set<std::string> routers_in(const std::vector<Node>& nodes) {
  std::set<std::string> names;
  for (const Node& node : nodes) {
    if (!std::holds_alternative<op::Route>(node.op)) continue;
    const TensorSource* matrix = matrix_of(nodes[node.inputs[0].node]);
    if (matrix != nullptr) names.insert(matrix->name);
  }
  return names;
}

void keep_experts(Node& node, ExpertRange kept) {
  if (auto* mix = std::get_if<op::Mix>(&node.op)) mix->experts = kept;
  auto* matmul = std::get_if<op::ExpertMatmul>(&node.op);
  if (matmul == nullptr) return;
  const ExpertRange had = matmul->experts;
  const int skipped = kept.first - had.first;
  const int end = kept.first + kept.count;
  if (skipped < 0 || kept.count < 1 || skipped + kept.count > had.count) {
    fail("{} has no experts from {} up to {}", matmul->weights.name, kept.first, end);
  }
  const int64_t rows = matmul->weights.shape[0] / had.count;
  matmul->weights = slice_rows(matmul->weights, skipped * rows, kept.count * rows,
                               fmt::format("{}[{}:{}]", matmul->weights.name, kept.first, end));
  matmul->experts = kept;
}

int64_t bytes_read(const op::ExpertMatmul& op, int64_t bytes, int tokens) {
  const double idle = std::pow(1 - static_cast<double>(op.chosen) / op.total, tokens);
  return std::llround(static_cast<double>(bytes) * (1 - idle));
}

}  // namespace tare
