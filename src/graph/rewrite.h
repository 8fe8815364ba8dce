// Passes that turn a graph's plain nodes into those that a device runs, and what they share.
#pragma once

#include <functional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "graph/node.h"

namespace tare {

/// Makes a node of each rounding that the device needs before a matmul or attention. Fusion may
/// then do a rounding in another kernel, but never to another value.
std::vector<Node> insert_roundings(const std::vector<Node>& nodes,
                                   const std::function<DType(DType stored)>& operand_type);

// The passes of fusion, in order. After each, every value is computed by the same arithmetic.

/// Lets each node absorb those that only it reads.
std::vector<Node> absorb_inputs(std::vector<Node> nodes);
/// Matmuls of one input become one matmul on their stacked rows, and views of its result.
std::vector<Node> stack_siblings(const std::vector<Node>& nodes);
/// A matmul whose whole result is only rotated and stored, head by head, does that itself.
std::vector<Node> absorb_heads(std::vector<Node> nodes);

/// Copies nodes into a new list, whose inputs it renumbers.
class Rebuilder {
 public:
  explicit Rebuilder(size_t count) : moved_(count) {}

  [[nodiscard]] Node renumbered(Node node) const {
    for (Value& input : node.inputs) input = moved_[input.node];
    return node;
  }
  Value append(Node node) {
    nodes.push_back(std::move(node));
    return {static_cast<int>(nodes.size()) - 1};
  }
  void replace(size_t old, Node node) { moved_[old] = append(std::move(node)); }

  std::vector<Node> nodes;

 private:
  std::vector<Value> moved_;
};

/// Keeps the last node, and all that it needs.
std::vector<Node> drop_unused(const std::vector<Node>& nodes);

/// For each node, those that read it, in order and as often as they do.
std::vector<std::vector<int>> find_readers(const std::vector<Node>& nodes);

/// The names of matrices that several nodes use. Each is held once, so it cannot be rearranged.
std::set<std::string> shared_matrices(const std::vector<Node>& nodes);

}  // namespace tare
