#include "sparse/paths/potentials.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <numeric>

#include "core/error.h"

namespace tare::paths {
namespace {

/// The first vertex is also the last.
[[noreturn]] void fail_with_cycle(std::span<const int32_t> cycle) {
  constexpr size_t kShown = 20;
  fail("the graph has a negative cycle: {}{}",
       fmt::join(cycle.first(std::min(cycle.size(), kShown)), " -> "),
       cycle.size() > kShown ? fmt::format(" and {} edges more", cycle.size() - kShown) : "");
}

/// Bellman and Ford's parents form a cycle only if it is negative.
void refuse_cycle_among(const csr::Indices& parents) {
  csr::Indices walk(parents.size(), -1);
  for (int first = 0; first < std::ssize(parents); ++first) {
    int v = first;
    for (; v >= 0 && walk[v] < 0; v = parents[v]) walk[v] = first;
    if (v < 0 || walk[v] != first) continue;
    csr::Indices cycle = {v, parents[v]};
    while (cycle.back() != v) cycle.push_back(parents[cycle.back()]);
    std::ranges::reverse(cycle);
    fail_with_cycle(cycle);
  }
}

/// The least weight of any path that ends in each vertex.
std::vector<double> potentials_of(const csr::Adjacency& outgoing) {
  const int vertices = outgoing.vertices();
  std::vector<double> potentials(vertices);
  csr::Indices parents(vertices, -1);
  std::deque<int> queue(vertices);
  std::iota(queue.begin(), queue.end(), 0);
  std::vector<bool> is_queued(vertices, true);
  for (int64_t taken = 1; !queue.empty(); ++taken, queue.pop_front()) {
    const int v = queue.front();
    is_queued[v] = false;
    for (int arc = outgoing.starts[v]; arc < outgoing.starts[v + 1]; ++arc) {
      const int to = outgoing.ends[arc];
      if (potentials[v] + outgoing.weights[arc] >= potentials[to]) continue;
      potentials[to] = potentials[v] + outgoing.weights[arc];
      parents[to] = v;
      if (!is_queued[to]) queue.push_back(to);
      is_queued[to] = true;
    }
    if (taken % vertices == 0) refuse_cycle_among(parents);
  }
  return potentials;
}

}  // namespace

std::vector<double> reweight(int vertices, SparseMatrix::Entries& edges, bool is_directed) {
  auto& [rows, columns, weights] = edges;
  for (size_t i = 0; i < weights.size(); ++i) {
    if (!(weights[i] > -INFINITY))
      fail("the edge from {} to {} weighs {}", rows[i], columns[i], weights[i]);
    if (weights[i] >= 0) continue;
    if (rows[i] == columns[i]) fail_with_cycle(std::array{rows[i], rows[i]});
    if (!is_directed) fail_with_cycle(std::array{rows[i], columns[i], rows[i]});
  }
  if (std::ranges::all_of(weights, [](double weight) { return weight >= 0; })) return {};
  std::vector<double> potentials =
      potentials_of(csr::adjacency_of(vertices, edges, csr::Direction::kFromRows));
  for (size_t i = 0; i < weights.size(); ++i) {
    weights[i] = weights[i] + potentials[rows[i]] - potentials[columns[i]];
  }
  return potentials;
}

}  // namespace tare::paths
