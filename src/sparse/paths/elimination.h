// Gaussian elimination in the min-plus semiring: Floyd-Warshall on only the entries that fill in.
#pragma once

#include <optional>

#include "sparse/graph/adjacency.h"

namespace tare::paths {

/// The arcs between each vertex and later ones, once those before it are gone. Vertices are named
/// by their places in the order.
class Elimination {
 public:
  /// Finds where those arcs are, unless there are more than `most_arcs`.
  static std::optional<Elimination> analyse(const csr::Adjacency& undirected, csr::Indices places,
                                            int64_t most_arcs);

  [[nodiscard]] const csr::Indices& places() const { return places_; }
  [[nodiscard]] int arcs() const { return starts_.back(); }
  /// The pairs of arcs that factor() has to add.
  [[nodiscard]] double work() const;

  struct Factors {
    csr::Adjacency climbing;  ///< From each vertex to later ones,
    csr::Adjacency incoming;  ///< and from later ones to it.
  };
  [[nodiscard]] Factors factor(const csr::Adjacency& outgoing) const;

 private:
  csr::Indices places_;
  csr::Indices starts_{0};
  csr::Indices later_;  ///< Ascending for each vertex.
};

}  // namespace tare::paths
