#include "graph/runner.h"

#include <map>
#include <optional>

#include "core/error.h"
#include "graph/plan.h"
#include "graph/step.h"
#include "graph/weights.h"

namespace tare {
namespace {

int64_t slot_bytes(const Plan::Slot& slot, const Capacity& capacity) {
  return (slot.outputs_only ? capacity.outputs : capacity.tokens) * slot.stride() *
         bytes_of(slot.dtype);
}

Plan plan_logits(const Graph& graph, const Backend& backend, bool fused) {
  if (graph.nodes().empty() || !graph.nodes().back().outputs_only) {
    fail("a graph must end in a value that comes after keep_outputs");
  }
  return {graph, backend, fused};
}

}  // namespace

struct Runner::State {
  State(Backend& device, const Graph& graph, const LoadOptions& options)
      : backend(device),
        plan(plan_logits(graph, backend, options.fuse)),
        weights(backend, plan.nodes, options),
        observer(options.observer),
        cache_offsets(plan.nodes.size()) {
    for (int node = 0; node <= result(); ++node) {
      if (!is_cache(plan.nodes[node])) continue;
      cache_offsets[node] = page_bytes;
      page_bytes += backend.page_bytes(cache({node}));
    }
  }

  [[nodiscard]] int result() const { return static_cast<int>(plan.nodes.size()) - 1; }

  [[nodiscard]] Rows rows(Value value) const {
    const Node& node = plan.nodes[value.node];
    const int count = node.outputs_only ? step->size.outputs : step->size.tokens;
    if (const auto* view = std::get_if<op::Columns>(&node.op)) {
      return rows(node.inputs[0]).slice_columns(view->first, node.width);
    }
    if (std::holds_alternative<op::Constant>(node.op)) {
      return {weights.vector(value.node), node.dtype, count, node.width, 0};
    }
    const int slot = plan.slot_of[value.node];
    return {slots[slot].as(), node.dtype, count, node.width, plan.slots[slot].stride()};
  }

  /// The rows of an input that a node may lack.
  [[nodiscard]] Rows input(int node, size_t index) const {
    const std::vector<Value>& inputs = plan.nodes[node].inputs;
    return index < inputs.size() ? rows(inputs[index]) : Rows{};
  }

  /// A page holds every layer's keys and values, so it is committed, shared and freed as one.
  [[nodiscard]] Cache cache(Value value) const {
    const Node& node = plan.nodes[value.node];
    const int size = std::get<op::Groups>(node.op).size;
    void* data = pages.as() != nullptr ? pages.as() + cache_offsets[value.node] : nullptr;
    return {data, node.dtype, node.width / size, size, page_bytes};
  }

  [[nodiscard]] GroupsCall groups_call(int node) const {
    const auto& op = std::get<op::Groups>(plan.nodes[node].op);
    const bool cached = is_cache(plan.nodes[node]);
    return {.x = input(node, 0),
            .group_size = op.size,
            .norm_weights = weights.vector(node),
            .epsilon = op.epsilon,
            .rotations = input(node, 1),
            .target = op.target,
            .out = cached ? Rows{} : rows({node}),
            .cache = cached ? cache({node}) : Cache{},
            .places = step->places};
  }

  void launch(const Plan::Launch& members) {
    const int index = members[0];
    const Node& node = plan.nodes[index];
    if (node.outputs_only && step->size.outputs == 0) return;
    if (std::holds_alternative<op::Groups>(node.op)) {
      GroupsCall calls[kMaxGroupsCalls];
      for (size_t i = 0; i < members.size(); ++i) calls[i] = groups_call(members[i]);
      backend.groups({calls, members.size()});
      return;
    }
    const Rows out = rows({index});
    const int prompt_rows = node.outputs_only ? 0 : step->size.prompt_tokens;
    if (const auto* matmul = std::get_if<op::Matmul>(&node.op)) {
      if (observer) observer(matmul->weights, input(index, 0));
      weights.matrix(index)->multiply({input(index, 0), out, weights.vector(index), matmul->gate,
                                       input(index, 1), prompt_rows});
    } else if (const auto* attention = std::get_if<op::Attention>(&node.op)) {
      backend.attention({input(index, 0), out, cache(node.inputs[1]), cache(node.inputs[2]),
                         attention->scale, attention->window, step->places, prompt_rows, step->runs,
                         step->size.runs});
    } else if (const auto* each = std::get_if<op::Elementwise>(&node.op)) {
      backend.elementwise(
          {input(index, 0), out, each->scale, each->activation, each->combine, input(index, 1)});
    } else if (const auto* rotations = std::get_if<op::Rotations>(&node.op)) {
      backend.rotations({step->places, weights.vector(index), rotations->amplitude, out});
    } else if (std::holds_alternative<op::KeepOutputs>(node.op)) {
      backend.elementwise({.a = input(index, 0), .out = out, .picked_rows = step->output_rows});
    } else {
      weights.matrix(index)->gather(step->ids, out);
    }
  }

  void launch_all() {
    for (const Plan::Launch& members : plan.launches) launch(members);
    if (step->size.outputs > 0) backend.sample({rows({result()}), step->draws, picks.as<Pick>()});
  }

  Backend& backend;
  Plan plan;
  LoadedWeights weights;
  decltype(LoadOptions::observer) observer;
  std::vector<int64_t> cache_offsets;  // For each node, within a page.
  int64_t page_bytes = 0;

  std::vector<Buffer> slots;
  Buffer pages;
  Buffer picks;
  std::vector<Pick> host_picks;
  std::optional<Step> step;
  // Steps of pure decoding recur. The second of each size is recorded, and later ones replay it.
  std::map<Step::Size, std::function<void()>> recordings;
};

Runner::Runner(Backend& backend, const Graph& graph, const LoadOptions& options)
    : state_(std::make_unique<State>(backend, graph, options)) {}

Runner::~Runner() = default;

int64_t Runner::weight_bytes() const { return state_->weights.bytes(); }

int64_t Runner::dense_bytes() const { return state_->weights.dense_bytes(); }

bool Runner::is_resident() const { return state_->weights.is_resident(); }

int64_t Runner::page_bytes() const { return state_->page_bytes; }

int Runner::vocabulary() const { return state_->plan.nodes.back().width; }

int64_t Runner::workspace_bytes(const Capacity& capacity) const {
  // Sampling works on a copy of the logits.
  int64_t bytes = state_->backend.scratch_bytes() + int64_t{4} * capacity.outputs * vocabulary();
  for (const Plan::Slot& slot : state_->plan.slots) bytes += slot_bytes(slot, capacity);
  return bytes;
}

void Runner::reserve(const Capacity& capacity) {
  State& state = *state_;
  for (const Plan::Slot& slot : state.plan.slots) {
    state.slots.push_back(state.backend.allocate(slot_bytes(slot, capacity)));
  }
  state.pages = state.backend.allocate(capacity.pages * state.page_bytes);
  state.picks = state.backend.allocate(capacity.outputs * int64_t{sizeof(Pick)});
  state.step.emplace(state.backend, capacity, vocabulary());
}

std::span<const Pick> Runner::step(std::span<const Segment> segments) {
  State& state = *state_;
  state.step->upload(segments);
  const Step::Size size = state.step->size;
  if (size.tokens == 0) return {};
  if (size.prompt_tokens > 0 || size.tokens != size.outputs || state.observer || !is_resident() ||
      state.recordings.try_emplace(size).second) {
    state.launch_all();
  } else {
    std::function<void()>& replay = state.recordings[size];
    if (!replay) replay = state.backend.record([&state] { state.launch_all(); });
    replay();
  }
  state.host_picks.resize(size.outputs);
  state.backend.download(std::as_writable_bytes(std::span(state.host_picks)), state.picks.as());
  return state.host_picks;
}

void Runner::read_logits(int first, std::span<float> into) {
  const Rows logits = state_->rows({state_->result()});
  for (int row = first; !into.empty(); ++row, into = into.subspan(logits.width)) {
    state_->backend.download(std::as_writable_bytes(into.first(logits.width)), logits.row(row));
  }
}

void Runner::fill_page(int page, std::byte value) {
  const std::vector<std::byte> bytes(state_->page_bytes, value);
  state_->backend.upload(state_->pages.as() + page * state_->page_bytes, bytes);
}

}  // namespace tare
