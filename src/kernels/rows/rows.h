// Kernels that work row by row: maps over elements, reductions, norms, RoPE and KV writes.
//
// Inputs are F32 unless a comment says otherwise. A GPU rounds each result to the type of `out`;
// on the CPU, `out` is F32.
#pragma once

#include <cmath>
#include <cstdint>
#include <span>

#include "kernels/attention/attention.h"
#include "tare/activation.h"

namespace tare {

// kGeluTanh is x * sigmoid(kGeluLinear * x + kGeluCubic * x^3).
constexpr float kGeluLinear = 1.5957691216057308F;  // 2 * sqrt(2 / pi)
constexpr float kGeluCubic = 0.044715F * kGeluLinear;
constexpr float kHalfRoot = 0.7071067811865476F;

/// out = activation(a * scale), combined with b if there is one. A `b` of stride 0 is one row.
/// An `a` of one column serves every column.
struct ElementwiseCall {
  enum class Combine : uint8_t { kNone, kAdd, kMultiply };

  Rows a;
  Rows out;
  float scale = 1;
  Activation activation = Activation::kNone;
  Combine combine = Combine::kNone;
  Rows b = {};
  const int32_t* picked_rows = nullptr;  ///< If set, row i of `out` comes from this row of `a`.
  /// Results are clamped to these. A NaN stays one.
  float lowest = -INFINITY;
  float highest = INFINITY;
};

/// gpt-oss's SwiGLU. Columns 2i and 2i + 1 of `x` are a gate, which is capped at `limit`, and a
/// value, which is clamped to it. out = gate * sigmoid(sharpness * gate) * (value + 1).
struct ClampedGateCall {
  Rows x;
  Rows out;
  float sharpness;
  float limit;
};

/// Each head of `out` gets that head's columns of `a`, then of `b`, and then zeros, as far as it
/// has room. Each of the three has either a row for each head, or a token's heads in one row.
struct JoinHeadsCall {
  struct Head {
    int row;
    int first;
    int size;
  };

  Rows a;
  Rows b;
  Rows out;
  int tokens;
  int heads;

  /// Heads are numbered through all tokens.
  [[nodiscard]] TARE_HOST_DEVICE Head head_in(const Rows& rows, int number) const {
    if (rows.count != tokens) return {number, 0, rows.width};
    return {number / heads, number % heads * (rows.width / heads), rows.width / heads};
  }
};

/// `out` is F32, and has one column.
struct ReduceCall {
  Rows x;
  Rows out;
  Reduction reduction = Reduction::kSum;

  [[nodiscard]] TARE_HOST_DEVICE float identity() const {
    return reduction == Reduction::kSum ? 0 : -INFINITY;
  }
  TARE_HOST_DEVICE float operator()(float a, float b) const {
    if (reduction == Reduction::kSum) return a + b;
    return a > b || std::isnan(a) ? a : b;
  }
};

/// out = (x - mean) / sqrt(variance + epsilon) * weights + bias, over whole rows.
struct LayerNormCall {
  Rows x;
  Rows out;
  const float* weights;  ///< The bias follows them.
  float epsilon;
};

enum class Pooling : uint8_t {
  kFirst,
  kLast,
  kMax,
  kMean,
  kRootMean,      ///< The sum, over the square root of the count.
  kWeightedMean,  ///< The text's row i has the weight i + 1.
};

/// The rows of a text, of which the first few may be left out of its pooling. One always stays.
struct TextRows {
  int32_t first;
  int32_t count;
  int32_t skipped;
};

/// Each row of `out` is made of the rows of one text.
struct PoolCall {
  Rows x;
  Rows out;
  const TextRows* texts;
  Pooling mode;

  /// The rows of the text that count, from `begin` up to `end`.
  [[nodiscard]] TARE_HOST_DEVICE int begin(TextRows text) const {
    return mode == Pooling::kLast ? text.count - 1 : text.skipped;
  }
  [[nodiscard]] TARE_HOST_DEVICE int end(TextRows text) const {
    return mode == Pooling::kFirst ? text.skipped + 1 : text.count;
  }
  [[nodiscard]] TARE_HOST_DEVICE float weight(TextRows text, int row) const {
    const auto count = static_cast<float>(end(text) - begin(text));
    if (mode != Pooling::kWeightedMean)
      return 1 / (mode == Pooling::kRootMean ? sqrtf(count) : count);
    return static_cast<float>(2 * (row + 1)) / count /
           static_cast<float>(text.skipped + 1 + text.count);
  }
};

/// M-RoPE (Wang et al., 2024): pairs turn by a token's time, row and column in turn. So many turn
/// by each of the last two, and all others by its time.
struct RopeSections {
  int rows = 0;
  int columns = 0;

  bool operator==(const RopeSections&) const = default;
};

struct RopePlace {
  int32_t time;
  int32_t row;
  int32_t column;

  [[nodiscard]] TARE_HOST_DEVICE int of_pair(int pair, RopeSections sections) const {
    if (pair % 3 == 1 && pair / 3 < sections.rows) return row;
    return pair % 3 == 2 && pair / 3 < sections.columns ? column : time;
  }
};

/// How RoPE changes with a sequence's length.
struct RopeScaling {
  float amplitude = 1;
  /// If not zero, a longer sequence has other frequencies: see TokenPosition::rope_length.
  int short_context = 0;
  /// Dynamic NTK's factor, by which they follow from the length. With zero, which is LongRoPE, as
  /// many frequencies again follow the first.
  float dynamic_factor = 0;
  /// The amplitude is multiplied by 1 + growth * log(1 + position / growth_period), as for
  /// Ministral 3's queries. The quotient is rounded down.
  float growth = 0;
  int growth_period = 1;

  [[nodiscard]] TARE_HOST_DEVICE bool has_two_sets() const {
    return short_context > 0 && dynamic_factor == 0;
  }
};

/// out = the cosines, then the sines, of position * frequencies, times the amplitude.
struct RopeTableCall {
  const TokenPosition* places;
  const float* frequencies;
  RopeScaling scaling;
  Rows out;
  const RopePlace* rope_places = nullptr;  ///< If set, they stand in for the positions.
  RopeSections sections = {};
};

/// The angle is rounded to F32, as it is in transformers.
TARE_HOST_DEVICE void write_rope_entry(const RopeTableCall& call, int row, int index) {
  const TokenPosition place = call.places[row];
  const RopeScaling& scaling = call.scaling;
  const int pairs = call.out.width / 2;
  float frequency =
      call.frequencies[(scaling.has_two_sets() && place.rope_length > 0 ? pairs : 0) + index];
  const int length = place.rope_length > place.position ? place.rope_length : place.position + 1;
  if (scaling.dynamic_factor > 0 && length > scaling.short_context && index > 0) {
    const float excess = static_cast<float>(length - scaling.short_context) /
                         static_cast<float>(scaling.short_context);
    frequency /= powf(1 + scaling.dynamic_factor * excess,
                      static_cast<float>(index) / static_cast<float>(pairs - 1));
  }
  float amplitude = scaling.amplitude;
  if (const int periods = place.position / scaling.growth_period; scaling.growth != 0) {
    amplitude *= 1 + scaling.growth * logf(static_cast<float>(1 + periods));
  }
  const int position = call.rope_places != nullptr
                           ? call.rope_places[row].of_pair(index, call.sections)
                           : place.position;
  const float angle = static_cast<float>(position) * frequency;
  call.out.row(row)[index] = cosf(angle) * amplitude;
  call.out.row(row)[index + pairs] = sinf(angle) * amplitude;
}

/// Cuts each row of `x` into groups. Each is normalised, then rotated, then stored.
struct NormRopeCall {
  enum class Target : uint8_t { kRows, kKeys, kValues };

  Rows x;
  int group_size = 0;
  const float* norm_weights = nullptr;  ///< If set, group * weights / sqrt(mean square + epsilon).
  float epsilon = 0;
  Rows rope_table = {};  ///< If set, element i below half its width turns with i + that half.
  Target target = Target::kRows;
  Rows out = {};
  Cache cache = {};
  const TokenPosition* places = nullptr;
  Rows residual = {};  ///< If set, it is added to a norm that is neither rotated nor cached.
  float scale = 1;     ///< Of that sum.
};

/// Only such a call may have groups larger than a head.
TARE_HOST_DEVICE bool is_plain_norm(const NormRopeCall& call) {
  return call.target == NormRopeCall::Target::kRows && call.rope_table.data == nullptr;
}

/// How many independent NormRopeCalls share one launch.
constexpr int kMaxNormRopeCalls = 3;

/// Independent calls, on equally many rows.
struct NormRopeCalls {
  NormRopeCall calls[kMaxNormRopeCalls];
  int count = 0;
};

/// A norm of whole rows, as in NormRopeCall.
struct RowNorm {
  const float* weights = nullptr;
  float epsilon = 0;
};

TARE_KERNEL(void, elementwise, const ElementwiseCall& call);
TARE_KERNEL(void, clamped_gate, const ClampedGateCall& call);
TARE_KERNEL(void, join_heads, const JoinHeadsCall& call);
TARE_KERNEL(void, reduce, const ReduceCall& call);
TARE_KERNEL(void, layer_norm, const LayerNormCall& call);
TARE_KERNEL(void, pool, const PoolCall& call);
TARE_KERNEL(void, rope_table, const RopeTableCall& call);
/// At most kMaxNormRopeCalls independent calls, on equally many rows.
TARE_KERNEL(void, norm_rope, std::span<const NormRopeCall> calls);

}  // namespace tare
