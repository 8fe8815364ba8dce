// The gated delta rule on the CPU. A matrix is laid out as panels of kDeltaBlock columns. Columns
// do not interact, so a panel stays in the first-level cache while a chunk of tokens passes over
// it.
#include "kernels/delta/delta.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/delta/cpu/delta.cpp"
#include <hwy/foreach_target.h>

#include "kernels/rows/cpu/activation-inl.h"
#include "kernels/rows/cpu/norm_rope-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tare::HWY_NAMESPACE {
namespace {

using enum DeltaShape::Part;

constexpr int kChunkTokens = 16;
constexpr int kPanelVectors = kDeltaBlock / kLanes;
static_assert(4 * kDeltaBlock == 2 * kCacheLine);

/// A token as the rule takes it. Its result replaces its value.
struct Prepared {
  alignas(64) float parts[kValue + 1][kMaxDeltaHeadSize];
  float strength;
  float decay;
  float skip;
};

void prepare(const DeltaHead& head, int position, Prepared& token) {
  const int taps = position - head.window_start(position) + 1;
  for (int part = kQuery; part <= kValue; ++part) {
    const float* inputs[kMaxTaps];
    const float* weights[kMaxTaps];
    for (int back = 0; back < taps; ++back) {
      inputs[back] = head.input(part, position - back);
      weights[back] = head.tap(part, back);
    }
    const int size = head.size(part);
    const float* bias = head.bias(part);
    float* out = token.parts[part];
    Floats squares = splat(0);
    for (int i = 0; i < round_up(size, kDeltaBlock); i += kLanes) {
      Floats sum = bias != nullptr && i < size ? load(bias + i, size - i) : splat(0);
      for (int back = 0; back < taps && i < size; ++back) {
        sum = hn::MulAdd(load(inputs[back] + i, size - i), load(weights[back] + i, size - i), sum);
      }
      sum = activate(head.call.activation, sum);
      squares = hn::MulAdd(sum, sum, squares);
      store(sum, out + i);
    }
    if (part == kValue) break;
    const Floats scale = splat(head.unit_scale(part, sum_of(squares)));
    for (int i = 0; i < size; i += kLanes) store(hn::Mul(load(out + i), scale), out + i);
  }
  token.strength = head.strength(position);
  token.decay = head.decay(position);
  token.skip = head.skip();
}

/// Asks at once for all that `prepare` would wait for piece by piece.
HWY_INLINE void fetch_ahead(const DeltaHead& head) {
  const int position = head.span.start;
  for (int part = kQuery; part <= kValue; ++part) {
    for (int at = head.window_start(position); at <= position; ++at) {
      prefetch(head.input(part, at), 0, 4 * head.size(part));
      prefetch(head.tap(part, position - at), 0, 4 * head.size(part));
    }
  }
}

/// One token's rule on the panel that begins at `column`. Its passes fetch the `next` panel
/// between them. Mamba-2 has only the second.
template <bool IsMamba>
void apply(Prepared& token, float* panel, const float* next, int rows, int column) {
  const float* query = token.parts[kQuery];
  const float* key = token.parts[kKey];
  float* value = token.parts[kValue] + column;
  const Floats decay = splat(token.decay);
  Floats changes[kPanelVectors];
  Floats sums[kPanelVectors];

  for (Floats& sum : sums) sum = splat(0);
  const float* from = panel;
  for (int row = 0; row < rows && !IsMamba; ++row) {
    prefetch(next, int64_t{row} * kCacheLine, kCacheLine);
    const Floats weight = splat(key[row]);
    for (Floats& sum : sums) {
      sum = hn::MulAdd(weight, load(from), sum);
      from += kLanes;
    }
  }
  for (ptrdiff_t i = 0; i < kPanelVectors; ++i) {
    const Floats given = load(value + i * kLanes);
    changes[i] = hn::Mul(hn::NegMulAdd(decay, sums[i], given), splat(token.strength));
    sums[i] = IsMamba ? hn::Mul(given, splat(token.skip)) : splat(0);
  }
  for (int row = 0; row < rows; ++row) {
    prefetch(next, int64_t{IsMamba ? 2 * row : rows + row} * kCacheLine,
             (IsMamba ? 2 : 1) * kCacheLine);
    const Floats weight = splat(key[row]);
    const Floats asked = splat(query[row]);
    for (int i = 0; i < kPanelVectors; ++i, panel += kLanes) {
      const Floats updated = hn::MulAdd(decay, load(panel), hn::Mul(weight, changes[i]));
      store(updated, panel);
      sums[i] = hn::MulAdd(asked, updated, sums[i]);
    }
  }
  for (ptrdiff_t i = 0; i < kPanelVectors; ++i) store(sums[i], value + i * kLanes);
}

void finish(const DeltaHead& head, int position, float* result) {
  const int size = head.shape.value_size;
  const int64_t first = int64_t{head.index} * size;
  const float* gates = head.call.gates.row(head.row(position)) + first;
  float* out = head.call.out.row(head.row(position)) + first;
  if (!head.shape.is_mamba)
    normalise({head.norm_weights(), head.call.epsilon}, size, result, result);
  for (int i = 0; i < size; i += kLanes) {
    const Floats gate = activate(Activation::kSilu, load(gates + i, size - i));
    store(hn::Mul(load(result + i), gate), out + i, size - i);
  }
}

void run_chunk(const DeltaHead& head, int first, int end, float* matrix) {
  Prepared room[kChunkTokens];
  const auto tokens = std::span(room).first(end - first);
  for (int at = first; at < end; ++at) prepare(head, at, tokens[at - first]);
  const int rows = head.shape.key_size;
  const auto rule = head.shape.is_mamba ? apply<true> : apply<false>;
  for (int column = 0; column < head.shape.value_size; column += kDeltaBlock) {
    float* panel = matrix + int64_t{column} * rows;
    // After its last panel, a thread usually takes the next head.
    const bool is_last = column + kDeltaBlock >= head.shape.value_size;
    const float* next = is_last ? head.matrix(head.span.source) + head.shape.head_size()
                                : panel + int64_t{kDeltaBlock} * rows;
    for (Prepared& token : tokens) rule(token, panel, next, rows, column);
  }
  for (int at = std::max(first, head.span.position); at < end; ++at) {
    finish(head, at, tokens[at - first].parts[kValue]);
  }
}

/// The target's matrix changes in place. Tokens past `keep` go on in `scratch`.
void run_head(const DeltaHead& head, float* scratch) {
  const SequenceSpan& span = head.span;
  const int size = head.shape.matrix_size();
  float* matrix = head.matrix(span.target);
  fetch_ahead(head);
  if (span.start == 0) {
    std::fill_n(matrix, size, 0.F);
  } else if (span.source != span.target) {
    std::copy_n(head.matrix(span.source), size, matrix);
  }
  for (int at = span.start; at < span.end;) {
    if (at == span.keep) matrix = std::copy_n(matrix, size, scratch) - size;
    const int end = head.chunk_end(at, kChunkTokens);
    run_chunk(head, at, end, matrix);
    at = end;
    if (at != span.snapshot_at) continue;
    std::copy_n(matrix, size, head.matrix(span.snapshot));
    head.remember(span.snapshot, at, at, 0, 1);
  }
  head.remember(span.target, span.keep, span.end, 0, 1);
}

}  // namespace

void delta(dev::Cpu& device, const DeltaCall& call) {
  // Passages vary fastest, so that every thread has its share of a long prompt.
  device.pool.run(call.span_count * call.shape.value_heads, [&](int task, int worker) {
    run_head({call, task % call.span_count, task / call.span_count},
             device.scratch(worker, call.shape.matrix_size()));
  });
}

}  // namespace tare::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
#include "device/dispatch.h"

namespace tare {

HWY_EXPORT(delta);

void cpu::delta(dev::Cpu& device, const DeltaCall& call) { TARE_DISPATCH(delta)(device, call); }

int cpu::index_in_state(dev::Cpu& /*device*/, const DeltaShape& shape, int row, int column) {
  return (column / kDeltaBlock * shape.key_size + row) * kDeltaBlock + column % kDeltaBlock;
}

}  // namespace tare
#endif
