// The gated delta rule, a recurrent layer: its arguments, and its state as kernels see it.
//
// Each value head has a matrix S of [key size, value size]. A token's query, key and value come
// from a causal convolution and an activation. Query and key are scaled to unit length, and then
//
//   change = strength * (value - decay * key S),  S = decay * S + key^T change,  result = query S.
//
// The result is normalised and gated. Mamba-2 is the same rule without the correction. Its C, B
// and x are the query, key and value, its convolution has a bias, and nothing is normalised:
//
//   change = strength * value,  S = decay * S + key^T change,  result = query S + skip * value.
//
// A head's state is S and a ring of its latest inputs, which are both the convolution's window and
// a journal. Tokens that may yet be taken back enter the ring alone, and the next step replays
// those that stayed, so there is never anything to undo.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/buffer.h"
#include "device/kernel.h"
#include "tare/activation.h"

namespace tare {

constexpr int kMaxDeltaHeadSize = 128;
constexpr int kMaxTaps = 16;
/// How many tokens a state's ring may be ahead of its matrices.
constexpr int kMaxTentative = 8;
/// Each device lays a matrix out as it likes, with sides padded to a multiple of this.
constexpr int kDeltaBlock = 32;

struct DeltaShape {
  /// What a head takes of a token, in the order of a ring's row. The first three are convolved.
  enum Part : uint8_t { kQuery, kKey, kValue, kStrength, kDecay };

  int key_heads = 0;  ///< Each serves equally many value heads.
  int value_heads = 0;
  int key_size = 0;
  int value_size = 0;
  int taps = 0;  ///< Of the convolution.
  /// Whether the value heads take the key heads in turn, as in GGUF, rather than in runs.
  bool is_tiled = false;
  bool is_mamba = false;

  [[nodiscard]] TARE_HOST_DEVICE int key_width() const { return key_heads * key_size; }
  [[nodiscard]] TARE_HOST_DEVICE int value_width() const { return value_heads * value_size; }
  [[nodiscard]] TARE_HOST_DEVICE int channels() const { return 2 * key_width() + value_width(); }
  [[nodiscard]] int parameters() const {
    return taps * channels() + 2 * value_heads + (is_mamba ? value_heads + channels() : value_size);
  }
  [[nodiscard]] TARE_HOST_DEVICE int size(int part) const {
    return part < kValue ? key_size : part == kValue ? value_size : 1;
  }
  /// Where a value head's query, key or value begins among the channels.
  [[nodiscard]] TARE_HOST_DEVICE int channel(int part, int head) const {
    if (part == kValue) return (is_mamba ? 0 : 2 * key_width()) + head * value_size;
    const int key_head = is_tiled ? head % key_heads : head / (value_heads / key_heads);
    const int first = is_mamba ? channels() - (part + 1) * key_width() : part * key_width();
    return first + key_head * key_size;
  }

  // Of one value head's state, in floats. Heads that share keys each have room for them, so that no
  // two tasks touch the same memory, and a layer is one launch. The first of them always uses it.
  [[nodiscard]] TARE_HOST_DEVICE int matrix_size() const {
    return round_up(key_size, kDeltaBlock) * round_up(value_size, kDeltaBlock);
  }
  [[nodiscard]] TARE_HOST_DEVICE int ring_rows() const { return taps - 1 + kMaxTentative; }
  [[nodiscard]] TARE_HOST_DEVICE int ring_width() const { return 2 * key_size + value_size + 2; }
  [[nodiscard]] TARE_HOST_DEVICE int head_size() const {
    return matrix_size() + round_up(ring_rows() * ring_width(), kDeltaBlock);
  }
  [[nodiscard]] TARE_HOST_DEVICE int index_in_ring(int part, int position) const {
    const int column = part <= kValue ? part * key_size : ring_width() - 1 - (kDecay - part);
    return matrix_size() + position % ring_rows() * ring_width() + column;
  }

  /// What a step reads of a sequence's state, all but a few rows of the rings.
  [[nodiscard]] int64_t matrix_bytes() const { return int64_t{4} * value_heads * matrix_size(); }
  [[nodiscard]] int64_t state_bytes() const { return int64_t{4} * value_heads * head_size(); }
};

/// One sequence's share of a step. Its fields are positions, unless they say otherwise.
struct SequenceSpan {
  int32_t first_row;
  int32_t start;     ///< The source's matrices hold the tokens before this one.
  int32_t position;  ///< Of the first row. Tokens from `start` to here are in the source's rings.
  int32_t keep;      ///< The target's matrices are to hold the tokens before this one.
  int32_t end;
  int32_t source;            ///< A slot. It is not read if `position` is zero.
  int32_t target;            ///< A slot, usually the same.
  int32_t snapshot = -1;     ///< A third slot, for the state of the tokens before `snapshot_at`.
  int32_t snapshot_at = -1;  ///< After `position`, or negative if there is none to take.
};

struct DeltaCall {
  DeltaShape shape;
  /// All queries, all keys and all values, before the convolution. Mamba-2 has them in reverse.
  Rows mixed;
  Rows strengths;  ///< One a value head, before a sigmoid. Mamba-2 takes the decay's softplus.
  Rows decays;     ///< One a value head: decay = exp(-rate * softplus(this + bias)).
  Rows gates;      ///< The result is multiplied by silu of these.
  Rows out;
  /// The convolution's weights as [tap][channel], oldest tap first; each value head's rate; each
  /// one's bias. Then the norm's weights, or Mamba-2's skips and then its convolution's bias.
  const float* parameters = nullptr;
  Activation activation = Activation::kSilu;  ///< After the convolution.
  float epsilon = 0;                          ///< Of the norm.
  float* states = nullptr;                    ///< This layer's part of slot 0.
  int64_t slot_stride = 0;                    ///< In floats.
  const SequenceSpan* spans = nullptr;
  int span_count = 0;
  int prefill_rows = 0;  ///< As in MatmulArguments. Passages are in the order of their rows.
};

/// One value head in one span: the work of a task or a block.
class DeltaHead {
 public:
  TARE_HOST_DEVICE DeltaHead(const DeltaCall& call, int span_index, int head)
      : call(call), shape(call.shape), span(call.spans[span_index]), index(head) {}

  [[nodiscard]] TARE_HOST_DEVICE int size(int part) const { return shape.size(part); }
  [[nodiscard]] TARE_HOST_DEVICE int row(int position) const {
    return span.first_row + position - span.position;
  }
  [[nodiscard]] TARE_HOST_DEVICE float* matrix(int slot) const {
    return call.states + slot * call.slot_stride + int64_t{index} * shape.head_size();
  }
  [[nodiscard]] TARE_HOST_DEVICE float* in_ring(int slot, int part, int position) const {
    return matrix(slot) + shape.index_in_ring(part, position);
  }

  /// From this step's rows, or from the ring if the token came earlier.
  [[nodiscard]] TARE_HOST_DEVICE const float* input(int part, int position) const {
    if (position < span.position) return in_ring(span.source, part, position);
    if (part <= DeltaShape::kValue) return call.mixed.row(row(position)) + channel(part);
    return (part == DeltaShape::kStrength ? call.strengths : call.decays).row(row(position)) +
           index;
  }
  /// The first token that the convolution of the one at `position` reads.
  [[nodiscard]] TARE_HOST_DEVICE int window_start(int position) const {
    return position >= shape.taps ? position - shape.taps + 1 : 0;
  }
  /// The weights of an input that lies so many tokens back.
  [[nodiscard]] TARE_HOST_DEVICE const float* tap(int part, int back) const {
    return call.parameters + int64_t{shape.taps - 1 - back} * shape.channels() + channel(part);
  }
  [[nodiscard]] TARE_HOST_DEVICE const float* norm_weights() const {
    return rates() + int64_t{2} * shape.value_heads;
  }
  /// Of the convolution. Null if it has none.
  [[nodiscard]] TARE_HOST_DEVICE const float* bias(int part) const {
    return shape.is_mamba ? rates() + int64_t{3} * shape.value_heads + channel(part) : nullptr;
  }
  [[nodiscard]] TARE_HOST_DEVICE float skip() const {
    return shape.is_mamba ? rates()[2 * shape.value_heads + index] : 0;
  }

  /// The factor of a query or key whose elements' squares have that sum.
  [[nodiscard]] TARE_HOST_DEVICE float unit_scale(int part, float squares) const {
    if (shape.is_mamba) return 1;
    const float length = sqrtf(squares + 1e-6F);
    return 1 / (part == DeltaShape::kQuery ? length * sqrtf(static_cast<float>(shape.key_size))
                                           : length);
  }
  [[nodiscard]] TARE_HOST_DEVICE float strength(int position) const {
    return shape.is_mamba ? time_step(position)
                          : 1 / (1 + expf(-*input(DeltaShape::kStrength, position)));
  }
  /// Never a denormal, on which processors are slow.
  [[nodiscard]] TARE_HOST_DEVICE float decay(int position) const {
    const float exponent = rates()[index] * time_step(position);
    return exponent > 60 ? 0 : expf(-exponent);
  }

  /// Where a chunk of at most `most` tokens from `from` on ends: wherever a matrix is stored.
  [[nodiscard]] TARE_HOST_DEVICE int chunk_end(int from, int most) const {
    int end = from + most < span.end ? from + most : span.end;
    if (span.keep > from && span.keep < end) end = span.keep;
    return span.snapshot_at > from && span.snapshot_at < end ? span.snapshot_at : end;
  }

  /// Fills the ring of a slot whose matrix holds `held` tokens, up to `end`. Each of `threads`
  /// does its share. The source's own ring must no longer be needed.
  TARE_HOST_DEVICE void remember(int slot, int held, int end, int thread, int threads,
                                 int first_part = DeltaShape::kQuery) const {
    for (int position = window_start(held); position < end; ++position) {
      for (int part = first_part; part <= DeltaShape::kDecay; ++part) {
        const float* from = input(part, position);
        float* to = in_ring(slot, part, position);
        const int count = from == to ? 0 : size(part);
        for (int i = thread; i < count; i += threads) to[i] = from[i];
      }
    }
  }

  const DeltaCall& call;
  const DeltaShape& shape;
  const SequenceSpan span;
  const int index;

 private:
  [[nodiscard]] TARE_HOST_DEVICE int channel(int part) const { return shape.channel(part, index); }
  [[nodiscard]] TARE_HOST_DEVICE float time_step(int position) const {
    const float x = *input(DeltaShape::kDecay, position) + rates()[shape.value_heads + index];
    return x > 20 ? x : log1pf(expf(x));
  }
  [[nodiscard]] TARE_HOST_DEVICE const float* rates() const {
    return call.parameters + int64_t{shape.taps} * shape.channels();
  }
};

TARE_KERNEL(void, delta, const DeltaCall& call);
/// Where the device keeps an element of a head's matrix. The matrix's padding must be zeros.
TARE_KERNEL(int, index_in_state, const DeltaShape& shape, int row, int column);

}  // namespace tare
