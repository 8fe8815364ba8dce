#include "compiler/plan.h"

#include <algorithm>

#include "compiler/fusion.h"
#include "kernels/low_rank/low_rank.h"

namespace tare {
namespace {

/// Whether a node can run in the same launch as these.
bool joins(const PlanNodes& nodes, const Plan::Launch& launch, const PlanNode& node) {
  const PlanNode& first = nodes[launch.nodes[0]];
  const auto is_in_launch = [&](Value input) {
    return std::ranges::count(launch.nodes, owner_of(nodes, input)) > 0;
  };
  return first.is<fused::NormRope>() && node.is<fused::NormRope>() &&
         launch.nodes.size() < kMaxNormRopeCalls && first.outputs_only == node.outputs_only &&
         std::ranges::none_of(node.inputs, is_in_launch);
}

/// Whether a node is a norm of whole rows, which only matmuls read, as their x. There may be
/// several only where experts are among them: those must wait for their router, so they cannot be
/// stacked.
bool is_prologue(const PlanNodes& nodes, const std::vector<int>& readers, int index) {
  const PlanNode& node = nodes[index];
  const auto* norm = node.kernel.as<fused::NormRope>();
  const auto is_routed = [&](int i) { return nodes[i].is<fused::ExpertMatmul>(); };
  const auto takes_as_x = [&](int i) {
    return is_product(nodes[i]) && nodes[i].inputs[0].node == index &&
           std::ranges::count(readers, i) == 1;
  };
  return norm != nullptr && norm->size == node.width && node.inputs.size() == 1 &&
         !is_cache(node) && (readers.size() == 1 || std::ranges::any_of(readers, is_routed)) &&
         std::ranges::all_of(readers, takes_as_x);
}

std::vector<Plan::Launch> order_launches(const PlanNodes& nodes, bool fuses) {
  const auto readers = find_readers(nodes);
  const auto waits = [&](int index) { return fuses && is_prologue(nodes, readers[index], index); };
  std::vector<Plan::Launch> launches;
  std::vector<size_t> launch_of(nodes.size());
  for (int i = 0; i < std::ssize(nodes); ++i) {
    const PlanNode& node = nodes[i];
    if (!node.kernel.traits().is_launched || waits(i)) continue;
    if (const auto* rope = node.kernel.as<fused::NormRope>();
        rope != nullptr && rope->in_epilogue) {
      std::vector<int>& epilogue = launches[launch_of[owner_of(nodes, node.inputs[0])]].epilogue;
      epilogue.push_back(i);
      std::ranges::sort(epilogue, {}, [&](int head) { return nodes[head].inputs[0].node; });
      continue;
    }
    if (!fuses || launches.empty() || !joins(nodes, launches.back(), node)) launches.emplace_back();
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
  std::vector<int> busy_until;
  const auto assign = [&](int index, int launch) {
    const PlanNode& node = plan.nodes[index];
    const Plan::Slot wanted{node.width, node.dtype, node.outputs_only, node.rows_each};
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
    if (plan.nodes[index].is<op::Input>()) assign(index, 0);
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

PlanNodes lower(const Graph& graph, const dev::Device& device, bool fuses) {
  PlanNodes nodes = Lowering::lower(graph, device);
  return fuses ? absorb_heads(stack_siblings(absorb_inputs(std::move(nodes)))) : nodes;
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

Plan::Plan(const Graph& graph, const dev::Device& device, bool fuses)
    : costs(device.costs()),
      nodes(lower(graph, device, fuses)),
      launches(order_launches(nodes, fuses)) {
  assign_slots(*this);
}

bool Plan::fuses_prologue(const Launch& launch, int rows, bool has_prompts) const {
  if (!launch.prologue || has_prompts) return false;
  const PlanNode& norm = nodes[*launch.prologue];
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
  constexpr int kMultiple = 32;
  const int64_t fitting = costs.cache_bytes / 2 / widest / kMultiple * kMultiple;
  return static_cast<int>(std::clamp<int64_t>(fitting, costs.least_rows, costs.most_rows));
}

int64_t Plan::update_bytes(int rows, int outputs) const {
  int64_t most = 0;
  for (const PlanNode& node : nodes) {
    if (!node.matrix || node.matrix->updates.empty()) continue;
    const int64_t floats = node.matrix->shape[0] + inner_width(node.matrix->updates);
    most = std::max(most, 4 * round_up(floats, kRowAlignment) * node.items({rows, 0, outputs}));
  }
  return most;
}

int64_t Plan::slot_bytes(int rows, int outputs) const {
  int64_t bytes = update_bytes(rows, outputs);
  for (const Slot& slot : slots) bytes += (slot.outputs_only ? outputs : rows) * slot.row_bytes();
  return bytes;
}

}  // namespace tare
