#include "graph/describe.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "graph/experts.h"
#include "graph/kv_store.h"
#include "graph/plan.h"
#include "graph/weights.h"

namespace tare {
namespace {

using Words = std::vector<std::string_view>;

std::string_view word_for(Activation activation) {
  constexpr std::string_view kWords[] = {"", "silu", "gelu", "tanh", "relu", "sigmoid"};
  return kWords[static_cast<int>(activation)];
}

std::string_view word_if(bool condition, std::string_view word) { return condition ? word : ""; }

// The steps of each kind of node, of which some are empty.
Words steps_of(const op::Input& /*op*/, const Node& /*node*/) { return {}; }
Words steps_of(const op::Constant& /*op*/, const Node& /*node*/) { return {}; }
Words steps_of(const op::Columns& /*op*/, const Node& /*node*/) { return {}; }
Words steps_of(const op::Opaque& op, const Node& /*node*/) { return {op.name}; }
Words steps_of(const op::Embed& /*op*/, const Node& /*node*/) { return {"embed"}; }
Words steps_of(const op::Rotations& /*op*/, const Node& /*node*/) { return {"angles"}; }
Words steps_of(const op::Attention& /*op*/, const Node& /*node*/) { return {"attention"}; }
Words steps_of(const op::KeepOutputs& /*op*/, const Node& /*node*/) { return {"keep outputs"}; }

Words steps_of(const op::Delta& /*op*/, const Node& /*node*/) {
  return {"convolve", "delta rule", "norm", "gate"};
}

Words steps_of(const op::Elementwise& op, const Node& /*node*/) {
  using enum ElementwiseCall::Combine;
  return {word_if(op.scale != 1, "scale"), word_for(op.activation),
          word_if(op.combine == kAdd, "add"), word_if(op.combine == kMultiply, "multiply")};
}

Words steps_of(const op::Matmul& op, const Node& node) {
  Words words = {"matmul", word_if(!op.bias.empty(), "bias"), word_for(op.gate),
                 word_if(op.gate != Activation::kNone, "gate")};
  std::ranges::copy(steps_of(op.then, node), std::back_inserter(words));
  return words;
}

Words steps_of(const op::Route& /*op*/, const Node& /*node*/) { return {"route"}; }

Words steps_of(const op::ExpertMatmul& op, const Node& /*node*/) {
  return {"experts", word_for(op.gate), word_if(op.gate != Activation::kNone, "gate")};
}

Words steps_of(const op::Mix& op, const Node& node) {
  Words words = steps_of(op.then, node);
  words.insert(words.begin(), "mix");
  return words;
}

Words steps_of(const op::Groups& op, const Node& node) {
  return {word_if(!op.norm_weights.empty(), "norm"),
          word_if(node.inputs.size() > 1, op.adds_residual ? "add" : "rotate"),
          word_if(op.scale != 1, "scale"), word_if(is_cache(node), "KV write")};
}

class Describer {
 public:
  Describer(const Plan& plan, Backend& backend, const Workload& work)
      : plan_(plan),
        backend_(backend),
        work_(work),
        rows_per_token_(rows_per_token(plan.nodes)),
        kv_(backend, plan.nodes, work.kv) {}

  [[nodiscard]] PlanReport report() const {
    PlanReport report{.buffer_bytes = plan_.slot_bytes(work_.size.tokens, work_.size.outputs)};
    for (const Plan::Launch& launch : plan_.launches) {
      std::vector<int> members = launch.members();
      const Node& node = plan_.nodes[launch.nodes[0]];
      const bool has_prompts = !node.outputs_only && work_.size.prompt_tokens > 0;
      if (launch.prologue && !plan_.fuses_prologue(launch, rows_of(node), has_prompts)) {
        if (!launch.repeats_prologue) report.launches.push_back(describe({*launch.prologue}));
        members.erase(members.begin());
      }
      report.launches.push_back(describe(members));
    }
    return report;
  }

 private:
  [[nodiscard]] int rows_of(const Node& node) const {
    return node.outputs_only ? work_.size.outputs : work_.size.tokens;
  }

  [[nodiscard]] int64_t bytes_in(const Node& node, int64_t rows) const {
    return rows * node.width * bytes_of(node.dtype);
  }

  [[nodiscard]] int64_t sequences() const {
    return work_.size.tokens - std::max(work_.size.prompt_tokens, 1) + 1;
  }

  /// The bytes that attention reads of one cache. The rows of a prompt share them.
  [[nodiscard]] int64_t attended_bytes(const op::Attention& attention, Value cache) const {
    const Node& node = plan_.nodes[cache.node];
    const int first = first_visible(work_.context, attention.window);
    int64_t tokens = work_.context + std::max(work_.size.prompt_tokens, 1) - first;
    int64_t coded_bytes = 0;
    const auto index =
        std::count_if(plan_.nodes.begin(), plan_.nodes.begin() + cache.node, is_cache);
    if (kv_.is_coded(kv_.layer_of(static_cast<int>(index)))) {
      const auto& store = std::get<op::Groups>(node.op);
      const bool has_keys = store.target == GroupsCall::Target::kKeys;
      const int head_bytes =
          CodedCache{work_.kv.format}
              .shape({.head_size = store.size}, has_keys ? kv::Part::kKeys : kv::Part::kValues)
              .bytes();
      for (int page = first / kPageTokens; page <= work_.context / kPageTokens; ++page) {
        if (!reads_coded(work_.context, page)) continue;
        tokens -= (page + 1) * kPageTokens - std::max(first, page * kPageTokens);
        coded_bytes += int64_t{head_bytes} * (node.width / store.size);
      }
    }
    return sequences() * (bytes_in(node, tokens) + coded_bytes);
  }

  [[nodiscard]] LaunchReport describe(const std::vector<int>& members) const {
    LaunchReport report;
    Words words;
    std::set<int> inside;  // Values that never leave the launch.
    std::set<int> read;
    for (const int index : members) {
      const Node& node = plan_.nodes[index];
      Words steps = std::visit([&](const auto& op) { return steps_of(op, node); }, node.op);
      std::erase(steps, "");
      if (steps.empty()) steps = {"round"};
      for (const std::string_view step : steps) {
        if (index == members[0] || std::ranges::count(words, step) == 0) words.push_back(step);
      }
      add_weights(node, report);
      if (const auto* delta = std::get_if<op::Delta>(&node.op)) {
        report.cache_bytes += 2 * sequences() * delta->shape.matrix_bytes();  // Read and written.
      }
      for (const Value input : node.inputs) {
        const Node& from = plan_.nodes[input.node];
        const int owner = owner_of(plan_.nodes, input);
        if (std::ranges::count(members, owner) > 0) {
          inside.insert(owner);
        } else if (is_cache(from)) {
          report.cache_bytes += attended_bytes(std::get<op::Attention>(node.op), input);
        } else if (std::holds_alternative<op::Constant>(from.op)) {
          add_weights(from, report);
        } else if (read.insert(input.node).second) {
          report.activation_bytes += rows_per_token_[input.node] * bytes_in(from, rows_of(node));
        }
      }
    }
    for (const int index : members) {
      const Node& node = plan_.nodes[index];
      if (inside.contains(index)) continue;
      (is_cache(node) ? report.cache_bytes : report.activation_bytes) +=
          rows_per_token_[index] * bytes_in(node, rows_of(node));
    }
    report.work = fmt::format("{}", fmt::join(words, ", "));
    return report;
  }

  void add_weights(const Node& node, LaunchReport& report) const {
    report.weight_bytes += static_cast<int64_t>(vector_in(node).size_bytes());
    const TensorSource* matrix = matrix_of(node);
    if (matrix == nullptr) return;
    report.matrix = matrix->name;
    int64_t bytes = backend_.estimate_bytes(*matrix, work_.weights);
    if (const auto* experts = std::get_if<op::ExpertMatmul>(&node.op)) {
      bytes = bytes_read(*experts, bytes, rows_of(node));
    }
    const bool is_looked_up = std::holds_alternative<op::Embed>(node.op);
    report.weight_bytes += is_looked_up ? bytes / matrix->shape[0] * rows_of(node) : bytes;
  }

  const Plan& plan_;
  const Backend& backend_;
  const Workload& work_;
  std::vector<int> rows_per_token_;
  KvStore kv_;  ///< It has no pages.
};

}  // namespace

Explanation describe_plans(const Graph& graph, const OpenedBackend& opened, const Workload& work) {
  Backend& backend = *opened.backend;
  const Plan fused(graph, backend, true);
  const Plan unfused(graph, backend, false);
  return {backend.description(), opened.notes, fused.piece_rows(),
          Describer(fused, backend, work).report(), Describer(unfused, backend, work).report()};
}

}  // namespace tare
