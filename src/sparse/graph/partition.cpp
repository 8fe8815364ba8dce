#include "tare/partition.h"

#include <algorithm>

#include "core/error.h"
#include "sparse/graph/metis.h"

namespace tare {
namespace {

constexpr int kMostParts = 1 << 20;

void check_parts(int parts) {
  if (parts < 1 || parts > kMostParts) fail("parts is {}; expected 1 to {}", parts, kMostParts);
}

/// Nodes, each with a part. Returns how many each part has, once they are distinct and in order.
std::vector<int64_t> settle(std::vector<std::pair<int, int>>& nodes, int parts) {
  std::ranges::sort(nodes);
  nodes.erase(std::unique(nodes.begin(), nodes.end()), nodes.end());
  std::vector<int64_t> counts(parts);
  for (const auto& [part, node] : nodes) ++counts[part];
  return counts;
}

}  // namespace

std::vector<int32_t> partition(const SparseMatrix& graph, int parts) {
  check_parts(parts);
  return metis::partition(
      csr::adjacency_of(graph.rows(), csr::edges_of(graph), csr::Direction::kBoth), parts);
}

Subgraph subgraph(const SparseMatrix& graph, std::span<const int32_t> owners, int parts, int part) {
  const auto [rows, columns, values] = csr::edges_of(graph);
  check_parts(parts);
  if (std::ssize(owners) != graph.rows())
    fail("{} nodes have {} owners", graph.rows(), owners.size());
  Subgraph own;
  csr::Indices local(owners.size());
  for (int node = 0; node < graph.rows(); ++node) {
    if (owners[node] < 0 || owners[node] >= parts)
      fail("node {} is in part {}; expected 0 to {}", node, owners[node], parts - 1);
    if (owners[node] != part) continue;
    local[node] = static_cast<int32_t>(own.nodes.size());
    own.nodes.push_back(node);
  }
  std::vector<std::pair<int, int>> halo;
  std::vector<std::pair<int, int>> sent;
  for (int entry = 0; entry < graph.entries(); ++entry) {
    const int to = owners[rows[entry]];
    const int from = owners[columns[entry]];
    if (to == part) own.positions.push_back(entry);
    if (to == part && from != part) halo.emplace_back(from, columns[entry]);
    if (to != part && from == part) sent.emplace_back(to, columns[entry]);
  }
  own.receive_counts = settle(halo, parts);
  own.send_counts = settle(sent, parts);
  for (const auto& [to, node] : sent) own.sent.push_back(local[node]);
  for (size_t i = 0; i < halo.size(); ++i)
    local[halo[i].second] = static_cast<int32_t>(own.nodes.size() + i);
  for (const int entry : own.positions) {
    own.entries.rows.push_back(local[rows[entry]]);
    own.entries.columns.push_back(local[columns[entry]]);
    if (!values.empty()) own.entries.values.push_back(values[entry]);
  }
  return own;
}

}  // namespace tare
