// The launches that compute a graph on one kind of device, and the buffers between them.
#pragma once

#include <vector>

#include "graph/graph.h"
#include "kernels/backend.h"

namespace tare {

struct Plan {
  /// Rows that values of one width and type take turns in. Nothing writes past that width, so the
  /// padding stays zero, as matmuls need it.
  struct Slot {
    int width;
    DType dtype;
    bool outputs_only;

    bool operator==(const Slot&) const = default;
    [[nodiscard]] int64_t stride() const;
  };

  /// One node, or several independent Groups nodes.
  using Launch = std::vector<int>;

  Plan(const Graph& graph, const Backend& backend, bool fused);

  std::vector<Node> nodes;
  std::vector<Launch> launches;
  std::vector<Slot> slots;
  std::vector<int> slot_of;  ///< For each node. A view, a constant or a cache has none: -1.
};

}  // namespace tare
