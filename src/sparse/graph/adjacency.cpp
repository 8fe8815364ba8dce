#include "sparse/graph/adjacency.h"

#include <numeric>

#include "core/error.h"

namespace tare::csr {

Adjacency adjacency_of(int vertices, const SparseMatrix::Entries& entries, Direction direction) {
  if (direction == Direction::kBoth && 2 * std::ssize(entries.rows) > kMostEntries) {
    fail("the graph has {} edges; expected at most {}", entries.rows.size(), kMostEntries / 2);
  }
  const auto each_arc = [&](const auto& use) {
    for (size_t i = 0; i < entries.rows.size(); ++i) {
      const double weight = entries.values.empty() ? 1 : entries.values[i];
      if (entries.rows[i] == entries.columns[i]) continue;
      if (direction != Direction::kFromColumns) use(entries.rows[i], entries.columns[i], weight);
      if (direction != Direction::kFromRows) use(entries.columns[i], entries.rows[i], weight);
    }
  };
  Adjacency all{Indices(vertices + 1)};
  each_arc([&](int from, int, double) { ++all.starts[from + 1]; });
  std::partial_sum(all.starts.begin(), all.starts.end(), all.starts.begin());
  all.ends.resize(all.arcs());
  all.weights.resize(all.arcs());
  Indices next = all.starts;
  each_arc([&](int from, int to, double weight) {
    all.ends[next[from]] = to;
    all.weights[next[from]++] = weight;
  });

  Adjacency distinct;
  Indices latest(vertices, -1);  // The last arc that was kept to each vertex.
  for (int v = 0; v < vertices; ++v) {
    for (int arc = all.starts[v]; arc < all.starts[v + 1]; ++arc) {
      if (int32_t& kept = latest[all.ends[arc]]; kept >= distinct.arcs()) {
        distinct.weights[kept] = std::min(distinct.weights[kept], all.weights[arc]);
      } else {
        kept = static_cast<int32_t>(distinct.ends.size());
        distinct.add(all.ends[arc], all.weights[arc]);
      }
    }
    distinct.end_vertex();
  }
  return distinct;
}

SparseMatrix::Entries edges_of(const SparseMatrix& graph) {
  if (graph.rows() != graph.columns()) {
    fail("the graph's matrix is {} x {}; expected a square one", graph.rows(), graph.columns());
  }
  return graph.list_entries();
}

}  // namespace tare::csr
