// Passes that turn a graph's plain nodes into those that a device runs.
#pragma once

#include <functional>
#include <vector>

#include "graph/graph.h"

namespace tare {

/// Makes a node of each rounding that the device needs before a matmul or attention. Fusion may
/// then do a rounding in another kernel, but never to another value.
std::vector<Node> insert_roundings(const std::vector<Node>& nodes,
                                   const std::function<DType(DType stored)>& operand_type);

/// Joins nodes so that fewer kernels run. Each value is computed by the same arithmetic as before.
std::vector<Node> fuse(std::vector<Node> nodes);

}  // namespace tare
