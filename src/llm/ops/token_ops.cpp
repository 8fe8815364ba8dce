#include "llm/ops/token_ops.h"

#include "compiler/launcher.h"
#include "llm/ops/token_batch.h"

namespace tare::op {
namespace {

const TokenBatch& tokens_of(const Batch& batch) { return dynamic_cast<const TokenBatch&>(batch); }

}  // namespace

void Embed::launch(Launcher& at) const {
  const TokenBatch& batch = tokens_of(at.batch());
  const std::array keys = {batch.ids, batch.positions, batch.types};
  at.matrix()->gather(keys.at(static_cast<int>(key)), at.out());
}

void RopeTable::launch(Launcher& at) const {
  const TokenBatch& batch = tokens_of(at.batch());
  kernels::rope_table(at.device(),
                      {batch.places, at.vector(), scaling, at.out(),
                       sections != RopeSections{} ? batch.rope_places : nullptr, sections});
}

void Attention::lower(Lowering& plan) const {
  plan.round_operand(plan.input(1).dtype);
  plan.add(*this);
}

void Attention::launch(Launcher& at) const {
  const TokenBatch& batch = tokens_of(at.batch());
  const auto [keys, places] = batch.target(layer, kv::Part::kKeys);
  const Cache values = batch.kv.cache(layer, kv::Part::kValues);
  CodedCache coded = batch.kv.coded(layer);
  coded.places = batch.page_places(layer);
  if (coded.format != KvFormat::kExact && !shares_cache) {
    kernels::encode_pages(at.device(), {keys, values, coded, places, batch.size.rows});
  }
  const AttentionCall call{at.input(0),
                           at.out(),
                           keys,
                           values,
                           scale,
                           window,
                           is_causal ? places : batch.last_places,
                           at.prefill_rows(),
                           batch.tiles,
                           batch.tile_count,
                           coded,
                           is_causal,
                           cap,
                           at.vector()};
  kernels::attention(at.device(), call);
  // Images' rows attend again, which spares the prefill kernels a mask of another shape.
  for (const ImageRun& run : image_span > 0 ? batch.image_runs : std::span<const ImageRun>()) {
    kernels::attention(at.device(), call.for_span(run.row, run.features.count, run.end));
  }
}

/// The rows of a prompt share what they read.
int64_t Attention::state_bytes(const Batch& batch) const {
  const TokenBatch& step = tokens_of(batch);
  const Cache& shape = step.kv.shape(layer);
  const int first = first_visible(step.context, window);
  int64_t tokens = step.context + std::max(step.size.prefill_rows, 1) - first;
  int64_t head_bytes = 0;
  for (int page = first / kPageTokens; page <= step.context / kPageTokens; ++page) {
    if (!step.kv.is_coded(layer) || !reads_coded(step.context, page)) continue;
    tokens -= (page + 1) * kPageTokens - std::max(first, page * kPageTokens);
    head_bytes += CodedCache{step.kv.format(layer)}.head_bytes(shape);
  }
  head_bytes += 2 * tokens * shape.head_size * bytes_of(shape.dtype);
  return step.sequences() * shape.heads * head_bytes;
}

void JoinHeads::launch(Launcher& at) const {
  kernels::join_heads(
      at.device(), {at.input(0), at.input(1), at.out(), at.node().items(at.batch().size), heads});
}

void ExpertBias::launch(Launcher& at) {
  kernels::add_expert_biases(at.device(),
                             {at.input(0), {at.input(1), {0, kMaxExperts}}, at.out(), at.vector()});
}

void ClampedGate::launch(Launcher& at) const {
  kernels::clamped_gate(at.device(), {at.input(0), at.out(), sharpness, limit});
}

void Delta::launch(Launcher& at) const {
  const TokenBatch& batch = tokens_of(at.batch());
  const StateStore& store = batch.kv.states();
  kernels::delta(at.device(),
                 {shape, at.input(0), at.input(1), at.input(2), at.input(3), at.out(), at.vector(),
                  activation, epsilon, store.states(layer), store.slot_bytes() / 4, batch.spans,
                  batch.span_count, at.prefill_rows()});
}

int64_t Delta::state_bytes(const Batch& batch) const {
  return 2 * tokens_of(batch).sequences() * shape.matrix_bytes();  // Read and written.
}

void Pool::launch(Launcher& at) const {
  const Rows x = at.input(0);
  for (int first = 0; const Pooling mode : modes) {
    kernels::pool(at.device(),
                  {x, at.out().slice_columns(first, x.width), tokens_of(at.batch()).texts, mode});
    first += x.width;
  }
}

void KeepOutputs::launch(Launcher& at) {
  kernels::elementwise(
      at.device(),
      {.a = at.input(0), .out = at.out(), .picked_rows = tokens_of(at.batch()).output_rows});
}

}  // namespace tare::op
