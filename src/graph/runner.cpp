#include "graph/runner.h"

#include <map>
#include <optional>

#include "core/error.h"
#include "graph/executable.h"
#include "graph/step.h"

namespace tare {
namespace {

const Graph& ending_in_logits(const Graph& graph) {
  if (graph.nodes().empty() || !graph.nodes().back().outputs_only) {
    fail("a graph must end in a value that comes after keep_outputs");
  }
  return graph;
}

}  // namespace

struct Runner::State {
  State(Backend& device, const Graph& graph, const LoadOptions& options)
      : backend(device), model(backend, ending_in_logits(graph), options) {}

  void launch_all() {
    model.launch(*step);
    if (step->size.outputs > 0) {
      backend.sample({model.result(step->size), step->draws, picks.as<Pick>()});
    }
  }

  Backend& backend;
  Executable model;
  Buffer picks;
  std::vector<Pick> host_picks;
  std::optional<Step> step;
  // Steps of pure decoding recur. The second of each size is recorded, and later ones replay it.
  std::map<Batch::Size, std::function<void()>> recordings;
};

Runner::Runner(Backend& backend, const TokenGraph& graph, const LoadOptions& options)
    : state_(std::make_unique<State>(backend, graph, options)) {}

Runner::~Runner() = default;

int64_t Runner::weight_bytes() const { return state_->model.weights().bytes(); }

int64_t Runner::dense_bytes() const { return state_->model.weights().dense_bytes(); }

bool Runner::is_resident() const { return state_->model.weights().is_resident(); }

int64_t Runner::page_bytes() const { return state_->model.kv()->page_bytes(); }

int Runner::vocabulary() const { return state_->model.plan().nodes.back().width; }

int Runner::piece_rows() const { return state_->model.plan().piece_rows(); }

int64_t Runner::workspace_bytes(const Capacity& capacity) const {
  // Sampling works on a copy of the logits.
  return state_->backend.scratch_bytes() + int64_t{4} * capacity.outputs * vocabulary() +
         state_->model.plan().slot_bytes(capacity.tokens, capacity.outputs);
}

void Runner::reserve(const Capacity& capacity) {
  State& state = *state_;
  state.model.reserve(capacity.tokens, capacity.outputs);
  state.model.kv()->reserve(capacity.pages);
  state.picks = state.backend.allocate(capacity.outputs * int64_t{sizeof(Pick)});
  state.step.emplace(state.backend, capacity, vocabulary());
}

std::span<const Pick> Runner::step(std::span<const Segment> segments) {
  State& state = *state_;
  state.step->upload(segments);
  const Batch::Size size = state.step->size;
  if (size.tokens == 0) return {};
  if (size.prompt_tokens > 0 || size.tokens != size.outputs || !state.model.is_recordable() ||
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
  const Rows logits = state_->model.result(state_->step->size);
  for (int row = first; !into.empty(); ++row, into = into.subspan(logits.width)) {
    state_->backend.download(std::as_writable_bytes(into.first(logits.width)), logits.row(row));
  }
}

void Runner::fill_page(int page, std::byte value) { state_->model.kv()->fill_page(page, value); }

}  // namespace tare
