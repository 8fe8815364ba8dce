// The arguments of every kernel. All pointers are to the memory of the device that runs it.
//
// Inputs are F32 unless a comment says otherwise. A GPU rounds each result to the type of `out`;
// on the CPU, `out` is F32.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/buffer.h"
#include "kernels/sampling.h"

namespace tare {

/// The input of a matmul has rows whose stride is a multiple of this, and zeros past their width.
constexpr int kRowAlignment = 64;

enum class Activation : uint8_t { kNone, kSilu, kGeluTanh, kTanh };

// kGeluTanh is x * sigmoid(kGeluLinear * x + kGeluCubic * x^3).
constexpr float kGeluLinear = 1.5957691216057308F;  // 2 * sqrt(2 / pi)
constexpr float kGeluCubic = 0.044715F * kGeluLinear;

/// out = x * W^T + bias, then the gate, then + residual.
struct MatmulCall {
  Rows x;  ///< Of the type that Backend::operand_type gives for the matrix.
  Rows out;
  const float* bias = nullptr;
  /// If set, `out` is half as wide: column i is gate(product 2i) * product 2i + 1.
  Activation gate = Activation::kNone;
  Rows residual = {};
  /// The last rows are those of prompts, which a GPU may add up in another order.
  int prompt_rows = 0;
  const BFloat16* bf16_bias = nullptr;  ///< On a GPU, in place of `bias`.
};

/// out = activation(a * scale), combined with b if there is one. A `b` of stride 0 is one row.
struct ElementwiseCall {
  enum class Combine : uint8_t { kNone, kAdd, kMultiply };

  Rows a;
  Rows out;
  float scale = 1;
  Activation activation = Activation::kNone;
  Combine combine = Combine::kNone;
  Rows b = {};
  const int32_t* picked_rows = nullptr;  ///< If set, row i of `out` comes from this row of `a`.
};

constexpr int kPageTokens = 32;
constexpr int kMaxHeadSize = 256;

/// Where a token stands in its sequence, and that sequence's KV pages.
struct Place {
  const int32_t* pages;
  int32_t position;
};

/// One layer's keys, or its values, laid out as the device likes.
struct Cache {
  void* data = nullptr;
  DType dtype = DType::kF32;
  int heads = 0;
  int head_size = 0;
  int64_t page_stride = 0;  ///< Bytes from one page to the next.
};

/// out = the cosines, then the sines, of position * frequencies, times `amplitude`.
struct RotationsCall {
  const Place* places;
  const float* frequencies;
  float amplitude;
  Rows out;
};

/// The angle is rounded to F32, as it is in transformers.
TARE_HOST_DEVICE void write_rotation(const RotationsCall& call, int row, int index) {
  const float angle = static_cast<float>(call.places[row].position) * call.frequencies[index];
  call.out.row(row)[index] = cosf(angle) * call.amplitude;
  call.out.row(row)[index + call.out.width / 2] = sinf(angle) * call.amplitude;
}

/// Cuts each row of `x` into groups. Each is normalised, then rotated, then stored.
struct GroupsCall {
  enum class Target : uint8_t { kRows, kKeys, kValues };

  Rows x;
  int group_size = 0;
  const float* norm_weights = nullptr;  ///< If set, group * weights / sqrt(mean square + epsilon).
  float epsilon = 0;
  Rows rotations = {};  ///< If set, element i turns with element i + group_size / 2.
  Target target = Target::kRows;
  Rows out = {};
  Cache cache = {};
  const Place* places = nullptr;
};

/// How many independent GroupsCalls share one launch.
constexpr int kMaxGroupsCalls = 3;

/// At most kRunTokens consecutive tokens of one prompt.
struct Run {
  int32_t first;
  int32_t count;
};
constexpr int kRunTokens = 16;

/// Causal attention of each token over its own sequence's cache, which already holds that token.
struct AttentionCall {
  Rows queries;  ///< Of the type that Backend::operand_type gives for the cache.
  Rows out;
  Cache keys;
  Cache values;
  float scale = 1;  ///< Positive.
  int window = 0;   ///< A token sees this many tokens, itself included. Zero sees all.
  const Place* places = nullptr;
  int prompt_rows = 0;  ///< As in MatmulCall. `runs` cover exactly these.
  const Run* runs = nullptr;
  int run_count = 0;
};

/// The first position that the token at `position` sees.
TARE_HOST_DEVICE int first_visible(int position, int window) {
  return window > 0 && position >= window ? position - window + 1 : 0;
}

struct SampleCall {
  Rows logits;
  const Draw* draws;
  Pick* picks;
};

}  // namespace tare
