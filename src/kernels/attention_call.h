// The KV cache as kernels see it, and the arguments of attention. See calls.h.
#pragma once

#include <cstdint>

#include "core/buffer.h"

namespace tare {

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

}  // namespace tare
