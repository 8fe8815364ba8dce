// The gated delta rule on the CPU. A matrix is laid out as panels of kDeltaBlock columns. Columns
// do not interact, so a panel stays in the first-level cache while a chunk of tokens passes over
// it.
#include "kernels/delta/delta.h"

#include <numeric>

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

/// How many neighbouring heads a task takes. They share a query and a key, which only the first of
/// them convolves and remembers. Together they are no more work than one head of the largest size.
int heads_in_task(const DeltaShape& shape) {
  const int most = kMaxDeltaHeadSize / round_up(shape.value_size, kDeltaBlock);
  return shape.is_tiled ? 1 : std::gcd(shape.value_heads / shape.key_heads, most);
}

/// Prepares the token's parts from `first_part` on.
void prepare(const DeltaHead& head, int position, int first_part, Prepared& token) {
  const int taps = position - head.window_start(position) + 1;
  for (int part = first_part; part <= kValue; ++part) {
    const float* inputs[kMaxTaps];
    const float* weights[kMaxTaps];
    for (int back = 0; back < taps; ++back) {
      inputs[back] = head.input(part, position - back);
      weights[back] = head.tap(part, back);
    }
    const int size = head.size(part);
    const float* bias = head.bias(part);
    float* out = token.parts[part];
    for (int i = 0; i < round_up(size, kDeltaBlock); i += kLanes) {
      Floats sum = bias != nullptr && i < size ? load(bias + i, size - i) : splat(0);
      for (int back = 0; back < taps && i < size; ++back) {
        sum = hn::MulAdd(load(inputs[back] + i, size - i), load(weights[back] + i, size - i), sum);
      }
      store(sum, out + i);
    }
    // In a loop of their own, the activations' long chains of instructions overlap.
    Floats squares = splat(0);
    for (int i = 0; i < size; i += kLanes) {
      const Floats activated = activate(head.call.activation, load(out + i));
      squares = hn::MulAdd(activated, activated, squares);
      store(activated, out + i);
    }
    if (part == kValue) break;
    const Floats scale = splat(head.unit_scale(part, sum_of(squares)));
    for (int i = 0; i < size; i += kLanes) store(hn::Mul(load(out + i), scale), out + i);
  }
  token.strength = head.strength(position);
  token.decay = head.decay(position);
  token.skip = head.skip();
}

/// Asks at once for all that `prepare` and `remember` would wait for piece by piece.
HWY_INLINE void fetch_ahead(const DeltaHead& head, int first_part) {
  const int position = head.span.start;
  for (int part = first_part; part <= kValue; ++part) {
    const int bytes = 4 * head.size(part) + kCacheLine;  // Rows of a ring are not aligned.
    for (int at = head.window_start(position); at <= position; ++at) {
      prefetch(head.input(part, at), 0, bytes);
      prefetch(head.tap(part, position - at), 0, bytes);
    }
    prefetch(head.in_ring(head.span.target, part, position), 0, bytes);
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

void run_chunk(const DeltaHead& head, int first, std::span<Prepared> tokens, float* matrix) {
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
  for (int at = std::max(first, head.span.position); at < first + std::ssize(tokens); ++at) {
    finish(head, at, tokens[at - first].parts[kValue]);
  }
}

/// The targets' matrices change in place. Tokens past `keep` go on in `scratch`.
void run_heads(const DeltaCall& call, int span_index, int first_head, int count, float* scratch) {
  const auto for_each_head = [&](const auto& use) {
    for (int i = 0; i < count; ++i) {
      use(DeltaHead(call, span_index, first_head + i), i == 0 ? kQuery : kValue);
    }
  };
  const SequenceSpan& span = call.spans[span_index];
  const int size = call.shape.matrix_size();
  for_each_head([&](const DeltaHead& head, int first_part) {
    fetch_ahead(head, first_part);
    if (span.start == 0) {
      std::fill_n(head.matrix(span.target), size, 0.F);
    } else if (span.source != span.target) {
      std::copy_n(head.matrix(span.source), size, head.matrix(span.target));
    }
  });
  Prepared room[kChunkTokens];
  for (int at = span.start, end = 0; at < span.end; at = end) {
    end = DeltaHead(call, span_index, first_head).chunk_end(at, kChunkTokens);
    for_each_head([&](const DeltaHead& head, int first_part) {
      float* matrix = head.matrix(span.target);
      float* spare = scratch + int64_t{head.index - first_head} * size;
      if (at == span.keep) std::copy_n(matrix, size, spare);
      if (at >= span.keep) matrix = spare;
      for (int i = 0; i < end - at; ++i) prepare(head, at + i, first_part, room[i]);
      run_chunk(head, at, std::span(room).first(end - at), matrix);
      if (end != span.snapshot_at) return;
      std::copy_n(matrix, size, head.matrix(span.snapshot));
      head.remember(span.snapshot, end, end, 0, 1, first_part);
    });
  }
  for_each_head([&](const DeltaHead& head, int first_part) {
    head.remember(span.target, span.keep, span.end, 0, 1, first_part);
  });
}

}  // namespace

void delta(dev::Cpu& device, const DeltaCall& call) {
  // Passages vary fastest, so that every thread has its share of a long prompt.
  const int count = heads_in_task(call.shape);
  device.pool.run(call.span_count * call.shape.value_heads / count, [&](int task, int worker) {
    run_heads(call, task % call.span_count, task / call.span_count * count, count,
              device.scratch(worker, int64_t{count} * call.shape.matrix_size()));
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
