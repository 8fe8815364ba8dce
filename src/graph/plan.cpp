#include "graph/plan.h"

#include <algorithm>

#include "core/error.h"
#include "graph/experts.h"
#include "graph/rewrite.h"

namespace tare {
namespace {

/// Whether a node can run in the same launch as these.
bool joins(const std::vector<Node>& nodes, const Plan::Launch& launch, const Node& node) {
  const Node& first = nodes[launch.nodes[0]];
  const auto is_in_launch = [&](Value input) {
    return std::ranges::count(launch.nodes, owner_of(nodes, input)) > 0;
  };
  return std::holds_alternative<op::Groups>(first.op) &&
         std::holds_alternative<op::Groups>(node.op) && launch.nodes.size() < kMaxGroupsCalls &&
         first.outputs_only == node.outputs_only && std::ranges::none_of(node.inputs, is_in_launch);
}

/// Whether a node is a norm of whole rows, which only matmuls read, as their x. There may be
/// several only where experts are among them: those must wait for their router, so they cannot be
/// stacked.
bool is_prologue(const std::vector<Node>& nodes, const std::vector<int>& readers, int index) {
  const Node& node = nodes[index];
  const auto* norm = std::get_if<op::Groups>(&node.op);
  const auto is_routed = [&](int i) {
    return std::holds_alternative<op::ExpertMatmul>(nodes[i].op);
  };
  const auto takes_as_x = [&](int i) {
    return is_product(nodes[i]) && nodes[i].inputs[0].node == index &&
           std::ranges::count(readers, i) == 1;
  };
  return norm != nullptr && norm->size == node.width && node.inputs.size() == 1 &&
         !is_cache(node) && (readers.size() == 1 || std::ranges::any_of(readers, is_routed)) &&
         std::ranges::all_of(readers, takes_as_x);
}

std::vector<Plan::Launch> order_launches(const std::vector<Node>& nodes, bool fused) {
  const auto readers = find_readers(nodes);
  const auto waits = [&](int index) { return fused && is_prologue(nodes, readers[index], index); };
  std::vector<Plan::Launch> launches;
  std::vector<size_t> launch_of(nodes.size());
  for (int i = 0; i < std::ssize(nodes); ++i) {
    const Node& node = nodes[i];
    if (is_view(node) || std::holds_alternative<op::Constant>(node.op) ||
        std::holds_alternative<op::Input>(node.op) || waits(i)) {
      continue;
    }
    if (const auto* groups = std::get_if<op::Groups>(&node.op);
        groups != nullptr && groups->in_epilogue) {
      std::vector<int>& epilogue = launches[launch_of[owner_of(nodes, node.inputs[0])]].epilogue;
      epilogue.push_back(i);
      std::ranges::sort(epilogue, {}, [&](int head) { return nodes[head].inputs[0].node; });
      continue;
    }
    if (!fused || launches.empty() || !joins(nodes, launches.back(), node)) launches.emplace_back();
    launches.back().nodes.push_back(i);
    launch_of[i] = launches.size() - 1;
    if (!node.inputs.empty() && waits(node.inputs[0].node)) {
      launches.back().prologue = node.inputs[0].node;
      launches.back().repeats_prologue = readers[node.inputs[0].node][0] != i;
    }
  }
  return launches;
}

/// Gives each result a slot whose last reader ran in an earlier launch.
void assign_slots(Plan& plan) {
  const int count = static_cast<int>(plan.launches.size());
  std::vector<int> last_read(plan.nodes.size());
  for (int launch = 0; launch < count; ++launch) {
    for (const int node : plan.launches[launch].members()) {
      for (const Value input : plan.nodes[node].inputs)
        last_read[owner_of(plan.nodes, input)] = launch;
    }
  }
  last_read[owner_of(plan.nodes, {static_cast<int>(plan.nodes.size()) - 1})] = count;

  plan.slot_of.assign(plan.nodes.size(), -1);
  const std::vector<int> rows = rows_per_token(plan.nodes);
  std::vector<int> busy_until;
  const auto assign = [&](int index, int launch) {
    const Node& node = plan.nodes[index];
    const Plan::Slot wanted{node.width, node.dtype, node.outputs_only, rows[index]};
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
  };
  for (int index = 0; index < std::ssize(plan.nodes); ++index) {
    if (std::holds_alternative<op::Input>(plan.nodes[index].op)) assign(index, 0);
  }
  for (int at = 0; at < count; ++at) {
    const Plan::Launch& launch = plan.launches[at];
    for (const int index : launch.members()) {
      const bool is_consumed = !launch.epilogue.empty() && index == launch.nodes[0];
      if (!is_consumed && !is_cache(plan.nodes[index]) && plan.slot_of[index] < 0)
        assign(index, at);
    }
  }
}

std::vector<Node> lower(const Graph& graph, const Backend& backend, bool fused) {
  if (graph.nodes().empty()) fail("the graph is empty");
  std::vector<Node> nodes =
      insert_roundings(graph.nodes(), [&](DType stored) { return backend.operand_type(stored); });
  return fused ? absorb_heads(stack_siblings(absorb_inputs(std::move(nodes)))) : nodes;
}

}  // namespace

int64_t Plan::Slot::stride() const {
  // Rows that lie a multiple of 1 KiB apart would crowd into a few sets of a CPU's caches.
  const int64_t padded = round_up(width, kRowAlignment);
  return padded % 256 == 0 ? padded + kRowAlignment : padded;
}

std::vector<int> Plan::Launch::members() const {
  std::vector<int> all = nodes;
  if (prologue) all.insert(all.begin(), *prologue);
  all.insert(all.end(), epilogue.begin(), epilogue.end());
  return all;
}

Plan::Plan(const Graph& graph, const Backend& backend, bool fused)
    : costs(backend.costs()),
      nodes(lower(graph, backend, fused)),
      launches(order_launches(nodes, fused)) {
  assign_slots(*this);
}

bool Plan::fuses_prologue(const Launch& launch, int rows, bool has_prompts) const {
  if (!launch.prologue || has_prompts) return false;
  const Node& norm = nodes[*launch.prologue];
  const int64_t elements = int64_t{rows} * round_up(norm.width, kRowAlignment);
  const int64_t result = elements * bytes_of(norm.dtype);
  const int64_t read_again = (costs.prologue_copies - 1) * elements * int64_t{sizeof(float)};
  return result <= costs.prologue_bytes && read_again <= costs.launch_bytes + 2 * result;
}

int Plan::piece_rows() const {
  int64_t widest = 1;
  for (const Launch& launch : launches) {
    std::set<int> touched;
    for (const int index : launch.members()) {
      touched.insert(slot_of[index]);
      for (const Value input : nodes[index].inputs) touched.insert(slot_of[owner_of(nodes, input)]);
    }
    int64_t bytes = 0;
    for (const int slot : touched) {
      if (slot >= 0 && !slots[slot].outputs_only) bytes += slots[slot].row_bytes();
    }
    widest = std::max(widest, bytes);
  }
  // The weights stream through the other half.
  const int64_t fitting = costs.cache_bytes / 2 / widest / kPageTokens * kPageTokens;
  return static_cast<int>(std::clamp<int64_t>(fitting, costs.least_rows, costs.most_rows));
}

int64_t Plan::slot_bytes(int tokens, int outputs) const {
  int64_t bytes = 0;
  for (const Slot& slot : slots) bytes += (slot.outputs_only ? outputs : tokens) * slot.row_bytes();
  return bytes;
}

}  // namespace tare
