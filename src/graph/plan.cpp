#include "graph/plan.h"

#include <algorithm>

#include "graph/rewrite.h"

namespace tare {
namespace {

bool is_view(const Node& node) { return std::holds_alternative<op::Columns>(node.op); }

/// Whether a node can run in the same launch as these.
bool joins(const std::vector<Node>& nodes, const Plan::Launch& launch, const Node& node) {
  const Node& first = nodes[launch[0]];
  const auto is_in_launch = [&](Value input) { return std::ranges::count(launch, input.node) > 0; };
  return std::holds_alternative<op::Groups>(first.op) &&
         std::holds_alternative<op::Groups>(node.op) && launch.size() < kMaxGroupsCalls &&
         first.outputs_only == node.outputs_only && std::ranges::none_of(node.inputs, is_in_launch);
}

std::vector<Plan::Launch> order_launches(const std::vector<Node>& nodes, bool fused) {
  std::vector<Plan::Launch> launches;
  for (int i = 0; i < std::ssize(nodes); ++i) {
    if (is_view(nodes[i]) || std::holds_alternative<op::Constant>(nodes[i].op)) continue;
    if (!fused || launches.empty() || !joins(nodes, launches.back(), nodes[i])) {
      launches.emplace_back();
    }
    launches.back().push_back(i);
  }
  return launches;
}

/// Gives each result a slot whose last reader ran in an earlier launch.
void assign_slots(Plan& plan) {
  const int count = static_cast<int>(plan.launches.size());
  std::vector<int> last_read(plan.nodes.size());
  for (int launch = 0; launch < count; ++launch) {
    for (const int node : plan.launches[launch]) {
      for (const Value input : plan.nodes[node].inputs) {
        const Node& from = plan.nodes[input.node];
        last_read[is_view(from) ? from.inputs[0].node : input.node] = launch;
      }
    }
  }
  last_read.back() = count;

  plan.slot_of.assign(plan.nodes.size(), -1);
  std::vector<int> busy_until;
  for (int launch = 0; launch < count; ++launch) {
    for (const int index : plan.launches[launch]) {
      const Node& node = plan.nodes[index];
      if (is_cache(node)) continue;
      const Plan::Slot wanted{node.width, node.dtype, node.outputs_only};
      int slot = 0;
      while (slot < std::ssize(plan.slots) &&
             (plan.slots[slot] != wanted || busy_until[slot] >= launch)) {
        ++slot;
      }
      if (slot == std::ssize(plan.slots)) {
        plan.slots.push_back(wanted);
        busy_until.emplace_back();
      }
      plan.slot_of[index] = slot;
      busy_until[slot] = last_read[index];
    }
  }
}

}  // namespace

int64_t Plan::Slot::stride() const {
  // Rows that lie a multiple of 1 KiB apart would crowd into a few sets of a CPU's caches.
  const int64_t padded = round_up(width, kRowAlignment);
  return padded % 256 == 0 ? padded + kRowAlignment : padded;
}

Plan::Plan(const Graph& graph, const Backend& backend, bool fused)
    : nodes(insert_roundings(graph.nodes(),
                             [&](DType stored) { return backend.operand_type(stored); })) {
  if (fused) nodes = fuse(std::move(nodes));
  launches = order_launches(nodes, fused);
  assign_slots(*this);
}

}  // namespace tare
