// A weighted graph as lists of arcs, on the host.
#pragma once

#include "sparse/csr.h"
#include "tare/sparse.h"

namespace tare::csr {

struct Adjacency {
  Indices starts{0};
  Indices ends;
  std::vector<double> weights;

  [[nodiscard]] int vertices() const { return static_cast<int>(starts.size()) - 1; }
  [[nodiscard]] int arcs() const { return starts.back(); }

  /// Adds an arc of the vertex that the next call of end_vertex() completes.
  void add(int end, double weight) {
    ends.push_back(end);
    weights.push_back(weight);
  }
  void end_vertex() { starts.push_back(static_cast<int32_t>(ends.size())); }
};

/// Which ends of an entry get an arc to the other.
enum class Direction : uint8_t { kFromRows, kFromColumns, kBoth };

/// Without loops, and with only the lightest of parallel arcs.
Adjacency adjacency_of(int vertices, const SparseMatrix::Entries& entries, Direction direction);

/// The entries of a matrix, which must be square.
SparseMatrix::Entries edges_of(const SparseMatrix& graph);

}  // namespace tare::csr
