// Johnson's reweighting, which leaves no weight negative and every shortest path as it was.
#pragma once

#include "sparse/graph/adjacency.h"

namespace tare::paths {

/// Adds p[from] - p[to] to each weight, and returns p, or nothing if no weight is negative. It
/// throws on a NaN and on a negative cycle, which it names.
std::vector<double> reweight(int vertices, SparseMatrix::Entries& edges, bool is_directed);

}  // namespace tare::paths
