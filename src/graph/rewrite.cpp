#include "graph/rewrite.h"

#include <map>
#include <optional>

namespace tare {

std::vector<Node> drop_unused(const std::vector<Node>& nodes) {
  std::vector<bool> used(nodes.size());
  used.back() = true;
  for (size_t i = nodes.size(); i-- > 0;) {
    if (!used[i]) continue;
    for (const Value input : nodes[i].inputs) used[input.node] = true;
  }
  Rebuilder kept(nodes.size());
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (used[i]) kept.replace(i, kept.renumbered(nodes[i]));
  }
  return std::move(kept.nodes);
}

std::set<std::string> shared_matrices(const std::vector<Node>& nodes) {
  std::set<std::string> seen;
  std::set<std::string> shared;
  for (const Node& node : nodes) {
    const TensorSource* matrix = matrix_of(node);
    if (matrix != nullptr && !seen.insert(matrix->name).second) shared.insert(matrix->name);
  }
  return shared;
}

std::vector<std::vector<int>> find_readers(const std::vector<Node>& nodes) {
  std::vector<std::vector<int>> readers(nodes.size());
  for (int i = 0; i < std::ssize(nodes); ++i) {
    for (const Value input : nodes[i].inputs) readers[input.node].push_back(i);
  }
  return readers;
}

std::vector<Node> insert_roundings(const std::vector<Node>& nodes,
                                   const std::function<DType(DType stored)>& operand_type) {
  Rebuilder out(nodes.size());
  std::map<std::pair<int, DType>, Value> rounded;
  for (size_t i = 0; i < nodes.size(); ++i) {
    Node node = out.renumbered(nodes[i]);
    std::optional<DType> wanted;
    if (is_product(node)) {
      wanted = operand_type(matrix_of(node)->dtype);
    } else if (std::holds_alternative<op::Attention>(node.op)) {
      wanted = operand_type(out.nodes[node.inputs[1].node].dtype);
    }
    // An operand is whole, padded rows, which a view is not.
    if (wanted && (wanted != DType::kF32 || is_view(out.nodes[node.inputs[0].node]))) {
      const Value x = node.inputs[0];
      const auto [entry, is_new] = rounded.try_emplace({x.node, *wanted});
      if (is_new) {
        entry->second = out.append(
            {op::Elementwise{}, {x}, out.nodes[x.node].width, *wanted, node.outputs_only});
      }
      node.inputs[0] = entry->second;
    }
    out.replace(i, std::move(node));
  }
  return drop_unused(out.nodes);
}

}  // namespace tare
