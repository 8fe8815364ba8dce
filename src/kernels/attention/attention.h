// The KV cache as kernels see it, and the arguments of attention.
#pragma once

#include <algorithm>
#include <cstdint>

#include "codecs/kv/code.h"
#include "core/buffer.h"
#include "device/kernel.h"

namespace tare {

constexpr int kPageTokens = 32;
constexpr int kMaxHeadSize = 512;
constexpr int kMaxLatentSize = 640;
static_assert(kPageTokens == kv::kBlockSide);

/// Where a token stands in its sequence, and that sequence's KV pages.
struct TokenPosition {
  const int32_t* pages;
  int32_t position;
  int32_t rope_length = 0;  ///< As in Segment.
};

/// One layer's keys, or its values, laid out as the device likes.
struct Cache {
  void* data = nullptr;
  DType dtype = DType::kF32;
  int heads = 0;
  int head_size = 0;
  int64_t page_stride = 0;  ///< Bytes from one page to the next.
  /// In latent attention, one vector is both a token's key and its value. Its first half is stored
  /// with the keys and its second with the values, as one head whose size is a multiple of 32.
  bool is_latent = false;
};

/// Whether the token at `position` reads its sequence's page `index` encoded. That depends on
/// nothing else, so chunking cannot change a result. The first page draws much of all attention.
TARE_HOST_DEVICE bool reads_coded(int position, int index) {
  return index > 0 && index < position / kPageTokens;
}

/// The encoded pages of one layer. Tokens are still written to its Caches, which keep only a
/// sequence's first page and those that it is filling.
struct CodedCache {
  KvFormat format = KvFormat::kExact;  ///< kExact if there are none.
  std::byte* data = nullptr;           ///< In a page, each head has its keys and then its values.
  int64_t page_stride = 0;
  const kv::Codebook* books = nullptr;    ///< For kPq: that of the keys, then that of the values.
  const TokenPosition* places = nullptr;  ///< These tokens' tables of encoded pages.

  [[nodiscard]] TARE_HOST_DEVICE bool is_read(int position, int index) const {
    return format != KvFormat::kExact && reads_coded(position, index);
  }
  [[nodiscard]] TARE_HOST_DEVICE kv::Head shape(const Cache& cache, kv::Part part) const {
    return {format, part, round_up(cache.head_size, kv::kBlockSide)};
  }
  /// Of one head's keys and values.
  [[nodiscard]] TARE_HOST_DEVICE int head_bytes(const Cache& cache) const {
    return shape(cache, kv::Part::kKeys).bytes() + shape(cache, kv::Part::kValues).bytes();
  }
  [[nodiscard]] TARE_HOST_DEVICE kv::Head head(const Cache& cache, kv::Part part, int page,
                                               int index) const {
    kv::Head head = shape(cache, part);
    const int skipped = head.has_keys() ? 0 : shape(cache, kv::Part::kKeys).bytes();
    head.data = data + page * page_stride + (index * head_bytes(cache) + skipped);
    if (format == KvFormat::kPq) head.book = books + static_cast<int>(part);
    return head;
  }
};

TARE_HOST_DEVICE bool ends_coded_page(int position) {
  return (position + 1) % kPageTokens == 0 && reads_coded(position + 1, position / kPageTokens);
}

/// Encodes each page whose last token is among these. It comes between the stores and attention.
struct EncodeCall {
  Cache keys;
  Cache values;
  CodedCache coded;
  const TokenPosition* places = nullptr;
  int tokens = 0;
};

/// At most kQueryTileTokens consecutive tokens of one prompt. With a CodedCache, they share a page.
struct QueryTile {
  int32_t first;
  int32_t count;
};
constexpr int kQueryTileTokens = 16;

/// How many of the `left` tokens from `position` on make the next run.
constexpr int query_tile_length(int position, int left, bool is_coded) {
  return std::min(left, kQueryTileTokens - (is_coded ? position % kQueryTileTokens : 0));
}

/// Attention of each token over its own sequence's cache, which already holds that token.
struct AttentionCall {
  Rows queries;  ///< Of the type that Device::operand_type gives for the cache.
  Rows out;
  Cache keys;
  Cache values;
  float scale = 1;  ///< Positive.
  int window = 0;   ///< A token sees this many tokens, itself included. Zero sees all.
  const TokenPosition* places = nullptr;
  int prefill_rows = 0;  ///< As in MatmulArguments. `tiles` cover exactly these.
  const QueryTile* tiles = nullptr;
  int tile_count = 0;
  CodedCache coded = {};
  /// If not, each place is that of its sequence's last token. There is no window and no code then.
  bool is_causal = true;
  float cap = 0;  ///< If not zero, scaled scores become cap * tanh(score / cap).
  /// If set, each head of queries has a further score, whose value is zero.
  const float* sinks = nullptr;
  /// If not zero, tokens see on up to this position. None is prefilled, and there is no code then.
  int span_end = 0;

  /// The call in which `count` rows of one sequence, from row `first` on, see up to `end`.
  [[nodiscard]] AttentionCall for_span(int first, int count, int end) const {
    AttentionCall span = *this;
    span.queries = queries.slice(first, count);
    span.out = out.slice(first, count);
    span.places += first;
    span.prefill_rows = span.tile_count = 0;
    span.span_end = end;
    return span;
  }
  /// The position after the last that a token sees, if its place is at `position`.
  [[nodiscard]] TARE_HOST_DEVICE int end_seen(int position) const {
    return position < span_end ? span_end : position + 1;
  }
  /// Of the queries, and of the results.
  [[nodiscard]] TARE_HOST_DEVICE int head_size() const {
    return keys.is_latent ? 2 * keys.head_size : keys.head_size;
  }
  /// How many heads of queries share a KV head.
  [[nodiscard]] TARE_HOST_DEVICE int group() const {
    return queries.width / head_size() / keys.heads;
  }
  /// The last position that a token sees, which is so many rows after the one at `place`.
  [[nodiscard]] TARE_HOST_DEVICE int last_seen(const TokenPosition& place, int rows) const {
    return place.position + (is_causal ? rows : 0);
  }
};

/// The first position that the token at `position` sees.
TARE_HOST_DEVICE int first_visible(int position, int window) {
  return window > 0 && position >= window ? position - window + 1 : 0;
}

TARE_KERNEL(void, encode_pages, const EncodeCall& call);
TARE_KERNEL(void, attention, const AttentionCall& call);

/// The bytes of one page of `cache`, of which only the type and the shape are read.
TARE_KERNEL(int64_t, page_bytes, const Cache& cache);
/// Where an element lies within its head. Heads have equal shares of a page.
TARE_KERNEL(int, index_in_head, const Cache& cache, kv::Part part, int token, int element);

}  // namespace tare
