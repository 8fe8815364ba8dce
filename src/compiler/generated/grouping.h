// Which values of a graph go through memory, and which of those share a kernel.
#pragma once

#include "compiler/generated/loops.h"

namespace tare::gen {

/// Where a stored node is.
struct Home {
  enum class Kind : uint8_t { kInput, kOutput, kWorkspace };

  Kind kind;
  int64_t number;  ///< In the workspace, it counts bytes.
};

struct Grouping {
  struct Group {
    std::vector<int> members;
    LoopNest nest;
  };

  Grouping(const TensorGraph& graph, const Target& target);

  std::vector<TensorNode> nodes;  ///< With the strides in which they are stored.
  std::vector<Group> groups;      ///< In the order in which they run.
  std::map<int, Home> homes;
  int64_t workspace_bytes = 0;
};

/// The node that holds a scatter's index, and the element at which that begins.
std::pair<int, int64_t> find_index(const std::vector<TensorNode>& nodes, int scatter);

}  // namespace tare::gen
