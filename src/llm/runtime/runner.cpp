#include "llm/runtime/runner.h"

#include "core/error.h"
#include "llm/parallel/exchange.h"

namespace tare {
namespace {

const Graph& ending_in_outputs(const Graph&& graph) = delete;
const Graph& ending_in_outputs(const Graph& graph) {
  if (graph.nodes().empty() || !graph.nodes().back().results[0].outputs_only) {
    fail("a graph must end in a value that comes after keep_outputs");
  }
  return graph;
}

}  // namespace

int64_t workspace_bytes(const dev::Device& device, const Plan& plan, const Capacity& capacity) {
  const int64_t logits = int64_t{capacity.outputs} * plan.nodes.back().width;
  return device.scratch_bytes(capacity.tokens, logits) +
         plan.slot_bytes(capacity.tokens, capacity.outputs);
}

Runner::Runner(dev::Device& device, const TokenGraph& graph, const LoadOptions& options,
               const KvOptions& kv)
    : device_(device),
      kv_(device, graph, kv),
      text_rules_(TextRules::of(graph)),
      model_(device, ending_in_outputs(graph), options) {}

void Runner::load_draft(const TokenGraph& graph, const LoadOptions& options) {
  draft_.emplace(device_, ending_in_outputs(graph), options);
}

int64_t Runner::workspace_bytes(const Capacity& capacity) const {
  return tare::workspace_bytes(device_, model_.plan(), capacity) +
         (draft_ ? draft_->plan().slot_bytes(capacity.outputs, capacity.outputs) : 0);
}

void Runner::reserve(const Capacity& capacity) {
  model_.reserve(capacity.tokens, capacity.outputs);
  if (draft_) draft_->reserve(capacity.outputs, capacity.outputs);
  kv_.reserve(capacity.pages, capacity.copies);
  kv_.states().reserve(device_, capacity.states);
  sampled_ = device_.allocate(capacity.outputs * int64_t{sizeof(SampledToken)});
  step_ = std::make_unique<Step>(device_, kv_, capacity, vocabulary(), text_rules_);
}

void Runner::launch(Executable& executable, std::span<const Segment> segments) {
  step_->upload(segments, sampled_.as<SampledToken>());
  if (step_->size.rows > 0) launch_kernels(executable);
  Launched launched{std::vector<SampledToken>(step_->samples ? step_->size.outputs : 0)};
  const auto bytes = std::as_writable_bytes(std::span(launched.sampled));
  launched.wait = device_.download_async(bytes, sampled_.as());
  in_flight_.push_back(std::move(launched));
}

void Runner::launch_kernels(Executable& executable) {
  const Extent size = step_->size;
  const auto launch_all = [this, &executable, size] {
    launch_overlapping(executable, *step_);
    if (!step_->samples) return;
    kernels::sample(device_,
                    {executable.result(size), step_->sampling, sampled_.as<SampledToken>()});
  };
  const bool recurs = size.prefill_rows == 0 && size.rows == size.outputs;
  if (!recurs || !executable.is_recordable()) return launch_all();
  const auto [entry, is_new] = recordings_.try_emplace(
      {&executable, size, step_->span_count, step_->samples, step_->adapters != nullptr});
  if (is_new) return launch_all();
  if (!entry->second) entry->second = device_.record(launch_all);
  entry->second();
}

std::span<const SampledToken> Runner::collect() {
  collected_ = std::move(in_flight_.front());
  in_flight_.pop_front();
  collected_.wait();
  return collected_.sampled;
}

std::span<const SampledToken> Runner::step(std::span<const Segment> segments) {
  launch(segments);
  return collect();
}

std::span<const SampledToken> Runner::draft(std::span<const Segment> segments) {
  if (!draft_) fail("no draft graph has been loaded");
  launch(*draft_, segments);
  return collect();
}

void Runner::read_outputs(int first, std::span<float> into) {
  const Rows outputs = model_.result(step_->size);
  for (int row = first; !into.empty(); ++row, into = into.subspan(outputs.width)) {
    device_.download(std::as_writable_bytes(into.first(outputs.width)), outputs.row(row));
  }
}

}  // namespace tare
