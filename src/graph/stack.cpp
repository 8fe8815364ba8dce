// The passes that rearrange a matrix's rows, so that one matmul does the work of several nodes.
#include <algorithm>
#include <map>
#include <tuple>

#include "graph/rewrite.h"

namespace tare {
namespace {

/// For each node, the plain matmuls that can be stacked with it, itself included, in order.
std::vector<std::vector<size_t>> find_siblings(const std::vector<Node>& nodes) {
  // Operands and the result must be whole, padded rows, which a view is not.
  std::vector<bool> whole(nodes.size());
  whole.back() = true;
  for (const Node& node : nodes) {
    if (is_product(node) || std::holds_alternative<op::Attention>(node.op)) {
      whole[node.inputs[0].node] = true;
    }
  }
  const std::set<std::string> shared = shared_matrices(nodes);
  std::map<std::tuple<int, DType, Encoding, bool>, std::vector<size_t>> families;
  for (size_t i = 0; i < nodes.size(); ++i) {
    const Node& node = nodes[i];
    const auto* matmul = std::get_if<op::Matmul>(&node.op);
    if (matmul == nullptr || !matmul->is_linear() || node.dtype != DType::kF32 || whole[i] ||
        shared.contains(matmul->weights.name)) {
      continue;
    }
    families[{node.inputs[0].node, matmul->weights.dtype, matmul->weights.encoding,
              matmul->bias.empty()}]
        .push_back(i);
  }
  std::vector<std::vector<size_t>> siblings(nodes.size());
  for (const auto& [key, family] : families) {
    for (const size_t member : family) siblings[member] = family;
  }
  return siblings;
}

/// The nodes that take all of a matmul's result, in the order of its columns, if it can do their
/// work.
std::vector<int> find_heads(const std::vector<Node>& nodes,
                            const std::vector<std::vector<int>>& readers, int matmul) {
  const bool is_cut =
      std::ranges::all_of(readers[matmul], [&](int i) { return is_view(nodes[i]); });
  std::vector<int> heads;
  int columns = 0;
  for (const int part : is_cut ? readers[matmul] : std::vector{matmul}) {
    if (readers[part].size() != 1) return {};
    if (is_cut && std::get<op::Columns>(nodes[part].op).first != columns) return {};
    const Node& reader = nodes[readers[part][0]];
    const auto* groups = std::get_if<op::Groups>(&reader.op);
    if (groups == nullptr || !groups->norm_weights.empty() || !fits_epilogue(groups->size))
      return {};
    // The rotations must be ready when the matmul runs, and turn whole heads.
    if (reader.inputs.size() > 1 &&
        (reader.inputs[1].node >= matmul || nodes[reader.inputs[1].node].width != groups->size)) {
      return {};
    }
    heads.push_back(readers[part][0]);
    columns += reader.width;
  }
  if (columns != nodes[matmul].width || heads.size() > kMaxGroupsCalls) return {};
  return heads;
}

/// Puts the rows of each rotated head in pairs, as MatmulCall::heads needs them.
void pair_rows(op::Matmul& matmul, const std::vector<Node>& nodes, const std::vector<int>& heads) {
  std::vector<int> rows;
  for (const int index : heads) {
    const Node& part = nodes[index];
    const int size = std::get<op::Groups>(part.op).size;
    const auto first = static_cast<int>(rows.size());
    for (int i = 0; i < part.width; ++i) {
      const int paired = i - i % size + i % size / 2 + i % 2 * (size / 2);
      rows.push_back(first + (part.inputs.size() > 1 ? paired : i));
    }
  }
  const std::vector<float> bias = matmul.bias;
  for (size_t i = 0; i < bias.size(); ++i) matmul.bias[i] = bias[rows[i]];
  matmul.weights = select_rows(matmul.weights, std::move(rows), matmul.weights.name);
}

}  // namespace

std::vector<Node> stack_siblings(const std::vector<Node>& nodes) {
  const auto siblings = find_siblings(nodes);
  Rebuilder out(nodes.size());
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (siblings[i].size() < 2) {
      out.replace(i, out.renumbered(nodes[i]));
      continue;
    }
    if (siblings[i][0] != i) continue;
    std::vector<TensorSource> parts;
    std::vector<float> bias;
    for (const size_t member : siblings[i]) {
      const auto& matmul = std::get<op::Matmul>(nodes[member].op);
      parts.push_back(matmul.weights);
      bias.insert(bias.end(), matmul.bias.begin(), matmul.bias.end());
    }
    Node stacked = out.renumbered(nodes[i]);
    stacked.op = op::Matmul{stack_rows(std::move(parts)), std::move(bias)};
    stacked.width = static_cast<int>(matrix_of(stacked)->shape[0]);
    const Value all = out.append(std::move(stacked));
    int first = 0;
    for (const size_t member : siblings[i]) {
      const Node& part = nodes[member];
      out.replace(member, {op::Columns{first}, {all}, part.width, part.dtype, part.outputs_only});
      first += part.width;
    }
  }
  return std::move(out.nodes);
}

std::vector<Node> absorb_heads(std::vector<Node> nodes) {
  const auto readers = find_readers(nodes);
  const std::set<std::string> shared = shared_matrices(nodes);
  for (int i = 0; i < std::ssize(nodes); ++i) {
    auto* matmul = std::get_if<op::Matmul>(&nodes[i].op);
    if (matmul == nullptr || !matmul->is_linear() || nodes[i].dtype != DType::kF32 ||
        shared.contains(matmul->weights.name)) {
      continue;
    }
    const std::vector<int> heads = find_heads(nodes, readers, i);
    if (heads.empty()) continue;
    pair_rows(*matmul, nodes, heads);
    for (const int head : heads) std::get<op::Groups>(nodes[head].op).in_epilogue = true;
  }
  return nodes;
}

}  // namespace tare
