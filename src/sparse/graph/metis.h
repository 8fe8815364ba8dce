// METIS, which is loaded when it is first needed. Its graphs have each arc in both directions.
#pragma once

#include "sparse/graph/adjacency.h"

namespace tare::metis {

bool is_installed();

/// Each vertex's place in an order of elimination that leaves little fill.
csr::Indices nested_dissection(const csr::Adjacency& graph);

/// Each vertex's part. Parts are about equal, and few vertices have neighbours in another.
csr::Indices partition(const csr::Adjacency& graph, int parts);

}  // namespace tare::metis
