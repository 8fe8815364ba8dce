#include "llm/runtime/loaded_model.h"

#include <chrono>
#include <utility>

#include "compiler/ops.h"
#include "llm/offload/model_offload.h"
#include "llm/runtime/codebooks.h"
#include "llm/runtime/sizing.h"
#include "llm/speculation/draft_graph.h"

namespace tare {
namespace {

/// The options for pass `pass` of `passes` over the weights, whose progress counts as one.
LoadOptions load_options(const EngineOptions& options, int pass, int passes, int64_t& pass_bytes) {
  LoadOptions load{.weights = options.device.weights};
  if (!options.on_progress) return load;
  load.on_progress = [&, pass, passes](int64_t done, int64_t total) {
    if (pass == 0) pass_bytes = total;
    const double share = static_cast<double>(done) / static_cast<double>(total);
    if (pass > 0) done = static_cast<int64_t>((pass + share) * static_cast<double>(pass_bytes));
    options.on_progress(done, passes * pass_bytes);
  };
  return load;
}

/// A text's pages last for one step.
EngineOptions for_pooling(const EngineOptions& options, int context) {
  return {.device = options.device,
          .max_context = options.max_context != 0 ? std::min(options.max_context, context) : 0,
          .max_sequences = options.max_sequences,
          .step_tokens = options.step_tokens,
          .prefix_cache = false,
          .on_progress = options.on_progress,
          .draft = Draft::kNone,
          .task = ModelTask::kEmbed};
}

/// The CPU multiplies in F32, so it gains nothing by rounding keys and values that it does not
/// keep.
struct UnroundedGraph : TokenGraph {
  explicit UnroundedGraph(const TokenGraph& graph) {
    for (Node node : graph.nodes()) {
      if (node.is<op::CacheWrite>()) node.results[0].dtype = DType::kF32;
      append(std::move(node));
    }
  }
};

}  // namespace

LoadedModel::LoadedModel(const Model& model, const EngineOptions& given)
    : weights_(given.device.weights) {
  const EngineOptions options = model.pools() ? for_pooling(given, model.context_length) : given;
  const auto start = std::chrono::steady_clock::now();
  check_options(options, model.context_length);
  check_codebook_text(options.kv_calibration, model.vocabulary);
  auto [device, notes] = dev::open(options.device);
  device_ = std::move(device);
  notes.insert(notes.end(), model.notes.begin(), model.notes.end());

  Memory memory{.device = device_->kind(), .before_loading = device_->available_bytes()};
  const int passes = options.draft == Draft::kSelf ? 2 : 1;
  int64_t pass_bytes = 0;
  const OffloadPlan placement = place_model(*device_, model, options);
  LoadOptions load = load_options(options, 0, passes, pass_bytes);
  load.placement = &placement;
  std::optional<UnroundedGraph> unrounded;
  if (model.pools() && !device_->is_gpu()) unrounded.emplace(model.graph);
  runner_ = std::make_unique<Runner>(*device_, unrounded ? *unrounded : model.graph, load,
                                     kv_options(options, model.context_length));
  memory.is_split = !placement.splits.empty();
  if (memory.is_split) notes.push_back(note_on(placement.report));
  if (options.draft == Draft::kSelf) {
    runner_->load_draft(draft_graph(model.graph), load_options(options, 1, passes, pass_bytes));
  }
  memory.describe(runner_->kv());

  // The workspace grows with the pool, so it is sized for a pool that has all of the room.
  const StepLimits step = step_limits(options, runner_->piece_rows(), model.context_length);
  memory.room = device_->available_bytes();
  const int whole_text = model.pools() ? wanted_context(options, model.context_length) : 0;
  Capacity capacity{.tokens = step.sequences +
                              std::max({step.budget.tokens, whole_text, memory.layout.lookahead}),
                    .outputs = step.sequences + step.budget.scores,
                    .pages = size_pool(options, model.context_length, memory).pool.pages};
  memory.room -= runner_->workspace_bytes(capacity);
  const PoolSize size = size_pool(options, model.context_length, memory, step.budget.tokens);
  if (size.note) notes.push_back(*size.note);
  capacity.pages = size.pool.pages;
  capacity.copies = size.pool.copies();
  capacity.states = size.pool.states.slots();
  runner_->reserve(capacity);
  if (options.kv == KvFormat::kPq && capacity.copies > 0 && size.context > kCodebookWindow) {
    const auto on_step = [&] {
      if (options.on_progress) options.on_progress(passes * pass_bytes, passes * pass_bytes);
    };
    provide_codebooks(*runner_, capacity, {options.kv_calibration, device_->threads(), on_step});
  }

  loop_options_ = {.terms = {.vocabulary = model.vocabulary,
                             .context = size.context,
                             .end_tokens = model.end_tokens,
                             .defaults = model.generation,
                             .adapters = model.adapters,
                             .embedding_width = model.pools() ? runner_->vocabulary() : 0,
                             .vision = model.vision,
                             .has_lossy_cache = capacity.copies > 0},
                   .pool = size.pool,
                   .step = step,
                   .draft = options.draft,
                   // The host computes part of each step of a split model.
                   .runs_ahead = runner_->runs_ahead() && !memory.is_split};
  loop_options_.pool.rope = model.graph.changing_rope();
  loop_options_.pool.caches_answers = device_->is_batch_invariant();
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
  info_ = {.device = memory.device,
           .device_description = device_->description(),
           .notes = std::move(notes),
           .weight_bytes = runner_->weights().bytes() + runner_->draft_bytes(),
           .draft_bytes = runner_->draft_bytes(),
           .dense_bytes = runner_->weights().dense_bytes(),
           .step_bytes = runner_->weights().bytes() - runner_->weights().idle_bytes(),
           .kv_bytes_per_token =
               ceil_div(memory.sequence_bytes(size.context), round_up(size.context, kPageTokens)),
           .context = size.context,
           .vocabulary = model.vocabulary,
           .page_tokens = kPageTokens,
           .end_tokens = model.end_tokens,
           .stop_strings = model.generation.stop_strings,
           .load_seconds = seconds.count(),
           .task = model.task,
           .embedding_width = loop_options_.terms.embedding_width,
           .adapters = model.adapters,
           .adapter_bytes = runner_->weights().update_bytes()};
  if (!model.vision) return;
  info_.image_token = model.vision->token;
  info_.image_cell = model.vision->cell();
  info_.image_side = model.vision->side;
}

std::vector<float> LoadedModel::encode(const Image& image) {
  if (!tower_) tower_ = std::make_unique<Tower>(*device_, *loop_options_.terms.vision, weights_);
  return tower_->encode(image);
}

}  // namespace tare
