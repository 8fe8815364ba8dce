// The rules are Apollo's. Maps and views always join their readers. A reduction joins its readers
// if they can run row by row. Stored values share a kernel if they read the same data.
#include "compiler/generated/grouping.h"

#include <set>

#include "core/numeric.h"

namespace tare::gen {
namespace {

/// Longer chains of operations are cut, which bounds the depth of lowering's recursion.
constexpr int kLongestChain = 200;
constexpr size_t kMostMembers = 16;
constexpr int kMostTrials = 3;

using Group = Grouping::Group;

/// The stored nodes that must be ready before a kernel.
std::set<int> sources_of(const std::vector<TensorNode>& nodes, const Group& group) {
  std::set<int> sources;
  for (const Access& access : group.nest.buffers) {
    if (access.part != Access::Part::kValue) {
      sources.insert(find_index(nodes, access.node).first);
    } else if (std::ranges::count(group.members, access.node) == 0) {
      sources.insert(access.node);
    }
  }
  return sources;
}

bool broadcasts_to(const Shape& from, const Shape& to) {
  return std::ranges::equal(from, to, [](int64_t a, int64_t b) { return a == b || a == 1; });
}

class Grouper {
 public:
  Grouper(const std::vector<TensorNode>& nodes, const std::vector<TensorResult>& results)
      : nodes_(nodes), results_(results), is_stored_(nodes.size()) {
    std::vector<int> depths(nodes.size());
    for (size_t at = 0; at < nodes.size(); ++at) {
      for (const int input : nodes[at].inputs) depths[at] = std::max(depths[at], depths[input] + 1);
      is_stored_[at] =
          nodes[at].is_pinned || (depths[at] > kLongestChain && !nodes[at].as<Reindex>());
      if (is_stored_[at]) depths[at] = 0;
    }
    for (const TensorResult& result : results) is_stored_[result.node] = true;
  }

  /// Nodes from `first_alone` on get a kernel each.
  std::vector<Group> run(int first_alone) {
    std::optional<std::map<int, Group>> singles;
    while (!singles) singles = lower_each();
    for (auto& [node, single] : *singles) {
      if (node >= first_alone || !join(single)) {
        group_of_[node] = static_cast<int>(groups_.size());
        groups_.push_back(std::move(single));
      }
    }
    return std::move(groups_);
  }

 private:
  /// A kernel for each stored node that a result needs. Nothing, if more had to be stored.
  std::optional<std::map<int, Group>> lower_each() {
    std::map<int, Group> singles;
    std::set<int> pending;
    for (const TensorResult& result : results_) pending.insert(result.node);
    bool has_changed = false;
    while (!pending.empty()) {
      const int node = *pending.rbegin();
      if (nodes_[node].as<Input>() || nodes_[node].elements() == 0) {
        pending.erase(node);
        continue;
      }
      auto lowered = lower_kernel(nodes_, is_stored_, {node});
      if (const auto* needed = std::get_if<MustStore>(&lowered)) {
        is_stored_[needed->node] = true;
        has_changed |= !singles.empty();
        continue;
      }
      pending.erase(node);
      pending.merge(
          sources_of(nodes_, singles[node] = {{node}, std::get<LoopNest>(std::move(lowered))}));
    }
    return has_changed ? std::nullopt : std::optional(std::move(singles));
  }

  bool join(const Group& single) {
    const int node = single.members[0];
    const std::set<int> sources = sources_of(nodes_, single);
    int earliest = 0;
    for (const int source : sources) {
      if (group_of_.contains(source)) earliest = std::max(earliest, group_of_[source]);
    }
    int trials = 0;
    for (int at = static_cast<int>(groups_.size()) - 1; at >= earliest && trials < kMostTrials;
         --at) {
      if (!may_join(groups_[at], node, sources)) continue;
      ++trials;
      std::vector<int> members = groups_[at].members;
      members.push_back(node);
      auto lowered = lower_kernel(nodes_, is_stored_, members);
      if (std::holds_alternative<MustStore>(lowered)) continue;
      Group joined{members, std::get<LoopNest>(std::move(lowered))};
      if (std::ranges::any_of(joined.nest.buffers, [&](const Access& access) {
            return access.part != Access::Part::kValue &&
                   std::ranges::count(members, find_index(nodes_, access.node).first) > 0;
          })) {
        continue;
      }
      groups_[at] = std::move(joined);
      group_of_[node] = at;
      return true;
    }
    return false;
  }

  [[nodiscard]] bool may_join(const Group& group, int node, const std::set<int>& sources) const {
    const Shape& own = nodes_[node].shape;
    const Shape& domain =
        nodes_[std::ranges::max(group.members, {}, [&](int m) { return nodes_[m].elements(); })]
            .shape;
    if (group.members.size() >= kMostMembers ||
        !(broadcasts_to(own, domain) || broadcasts_to(domain, own))) {
      return false;
    }
    const int64_t elements = std::max(elements_in(own), elements_in(domain));
    return std::ranges::any_of(group.nest.buffers, [&](const Access& access) {
      return sources.contains(access.node) && nodes_[access.node].elements() * 2 > elements;
    });
  }

  const std::vector<TensorNode>& nodes_;
  const std::vector<TensorResult>& results_;
  std::vector<bool> is_stored_;
  std::vector<Group> groups_;
  std::map<int, int> group_of_;
};

/// Whether an input is read after it is overwritten, or at another place in the same kernel.
bool is_read_too_late(const std::vector<TensorNode>& nodes, const std::vector<Group>& groups,
                      const TensorResult& update) {
  const Instruction* store = nullptr;
  for (const Group& group : groups) {
    const bool reads = sources_of(nodes, group).contains(update.input);
    if (store != nullptr && reads) return true;
    const auto is_access = [&](const Instruction& each, Instruction::Kind kind, int node) {
      return each.kind == kind && group.nest.buffers[each.buffer] == Access{node};
    };
    for (const Instruction& each : group.nest.code) {
      if (is_access(each, Instruction::Kind::kStore, update.node)) store = &each;
    }
    if (store != nullptr && std::ranges::any_of(group.nest.code, [&](const Instruction& each) {
          return is_access(each, Instruction::Kind::kLoad, update.input) &&
                 each.affine != store->affine;
        })) {
      return true;
    }
  }
  return false;
}

/// A value takes the room of an earlier one of its size, whose last reader has run.
void assign_workspace(Grouping& plan) {
  std::map<int, size_t> last_read;
  for (size_t at = 0; at < plan.groups.size(); ++at) {
    for (const int source : sources_of(plan.nodes, plan.groups[at])) last_read[source] = at;
  }
  std::multimap<int64_t, int64_t> vacant;
  for (size_t at = 0; at < plan.groups.size(); ++at) {
    for (const int member : plan.groups[at].members) {
      if (plan.homes.contains(member)) continue;
      const int64_t bytes = plan.nodes[member].bytes();
      const auto room = vacant.extract(bytes);
      plan.homes[member] = {Home::Kind::kWorkspace, room ? room.mapped() : plan.workspace_bytes};
      if (!room) plan.workspace_bytes += round_up(bytes, 256);
    }
    for (const int source : sources_of(plan.nodes, plan.groups[at])) {
      const Home& home =
          plan.homes.try_emplace(source, Home{Home::Kind::kWorkspace, 0}).first->second;
      if (home.kind == Home::Kind::kWorkspace && last_read[source] == at) {
        vacant.emplace(plan.nodes[source].bytes(), home.number);
      }
    }
  }
}

}  // namespace

std::pair<int, int64_t> find_index(const std::vector<TensorNode>& nodes, int scatter) {
  int at = nodes[scatter].inputs[1];
  int64_t first = 0;
  for (; const auto* view = nodes[at].as<Reindex>(); at = nodes[at].inputs[0]) {
    const Shape& strides = nodes[nodes[at].inputs[0]].strides;
    first += std::inner_product(strides.begin(), strides.end(), view->offsets.begin(), int64_t{0});
  }
  return {at, first};
}

Grouping::Grouping(const TensorGraph& graph, const Target& target) : nodes(graph.nodes()) {
  std::vector<TensorResult> results = graph.results();
  const auto given = static_cast<int>(nodes.size());
  for (bool has_changed = true; std::exchange(has_changed, false);) {
    for (const TensorResult& result : results) nodes[result.node].strides = result.strides;
    groups = Grouper(nodes, results).run(given);
    // An update that cannot be made in place goes through the workspace, and is copied at the end.
    for (TensorResult& result : results) {
      if (result.input < 0 || result.node >= given || !is_read_too_late(nodes, groups, result))
        continue;
      TensorNode& value = nodes[result.node];
      if (!std::exchange(value.is_pinned, true))
        value.strides = dense_strides(value.shape, value.strides);
      nodes.push_back({Map{Function::kCopy}, value.dtype, value.shape, {result.node}});
      result.node = static_cast<int>(nodes.size()) - 1;
      has_changed = true;
    }
  }
  for (Group& group : groups) schedule(group.nest, target);

  for (int at = 0; at < given; ++at) {
    if (const auto* input = nodes[at].as<Input>()) homes[at] = {Home::Kind::kInput, input->number};
  }
  for (int outputs = 0; const TensorResult& result : results) {
    homes[result.node] =
        result.input >= 0 ? homes.at(result.input) : Home{Home::Kind::kOutput, outputs++};
  }
  assign_workspace(*this);
}

}  // namespace tare::gen
