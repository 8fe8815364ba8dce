// A warp's attention over KV pages in global memory, one page at a time, with a running softmax.
#pragma once

#include "codecs/kv/fragments.cuh"
#include "kernels/attention/cuda/cache.cuh"

namespace tare::cuda {

/// Below every score, and finite, so that a query that has seen nothing yet makes no NaN.
constexpr float kNoPeak = -3e38F;
constexpr float kLog2E = 1.4426950408889634F;

constexpr int kWarpQueries = 8;

/// Puts scores under the call's cap, before they are scaled.
class Cap {
 public:
  __device__ explicit Cap(const AttentionCall& call)
      : bound_(quotient(call.cap, call.scale)), rate_(quotient(2 * kLog2E, bound_)) {}

  __device__ __forceinline__ void apply(float& score) const {
    score = bound_ - quotient(2 * bound_, power_of_2(score * rate_) + 1);
  }

 private:
  float bound_;
  float rate_;
};

/// The weight of a head's sink, beside scores of that peak.
__device__ __forceinline__ float sink_weight(const AttentionCall& call, int head, float peak) {
  return call.sinks != nullptr ? exp2f(call.sinks[head] * kLog2E - peak) : 0;
}

/// How many of a head's values one warp sums. Those of larger heads would not fit its
/// registers, so each slice of them has a warp of its own, which finds the scores again.
template <int HeadSize>
constexpr int kSliceSize = HeadSize < 128 ? HeadSize : 128;

/// Eight queries of one KV head. Lane l has a share of query l / 4 and of its scores. The weighted
/// values are summed transposed, which halves their registers: there lane l has a share of queries
/// l % 4 * 2 and + 1. If `Coded`, the call may have encoded pages too.
template <class T, int HeadSize, bool Coded>
struct WarpAttention {
  static constexpr int kSlice = kSliceSize<HeadSize>;
  static constexpr bool kIsLatent = HeadSize == kMaxLatentSize;

  int first_value;  ///< Of its slice.
  Fragment<T> queries[HeadSize / 32] = {};
  int first = 0;  ///< The positions that the query sees.
  int end = 0;
  float peak = kNoPeak;  ///< Of the scores, which are scaled for powers of two.
  float mass = 0;        ///< This lane's share of the weights' sum.
  /// Entry n has row l / 4 of the values' pieces 2n and then 2n + 1, each for both queries.
  float sums[kSlice / 16][4] = {};

  /// A call with a span has no codes, and a kernel that is only for those has no register to spare.
  __device__ __forceinline__ static int end_seen(const AttentionCall& call, int position) {
    return Coded && HeadSize < kMaxHeadSize ? position + 1 : call.end_seen(position);
  }

  __device__ __forceinline__ void set_query(const AttentionCall& call, int row, int head,
                                            int position) {
    const int size = kIsLatent ? call.head_size() : call.keys.head_size;
    const T* query = call.queries.row<T>(row) + head * size;
#pragma unroll
    for (int chunk = 0; chunk < HeadSize / 32; ++chunk) {
      const int at = chunk * 32 + lane_id() % 4 * 8;
      if (size % 8 != 0) {
        queries[chunk] =
            Fragment<T>::of([&](int i) { return at + i < size ? query[at + i] : T{}; });
      } else if (at < size) {
        queries[chunk] = load_fragment(query + at);
      }
    }
    first = first_visible(position, call.window);
    end = end_seen(call, position);
  }

  /// Page number `index` of a sequence whose positions below `written` are in the cache.
  __device__ __forceinline__ void add_page(const AttentionCall& call, int page, int kv_head,
                                           int index, int written) {
    if constexpr (Coded) {
      if (call.coded.is_read(written - 1, index)) return add_coded(call, page, kv_head, index);
    }
    const auto* keys = reinterpret_cast<const Fragment<T>*>(head_in_page(call.keys, page, kv_head));
    const auto* values =
        reinterpret_cast<const Fragment<T>*>(head_in_page(call.values, page, kv_head));
    float scores[kPageTokens / 8][4] = {};
#pragma unroll
    for (int i = 0; i < HeadSize / 8; ++i) {
      const Fragment<T> piece = key_piece(call.keys.head_size, keys, values, i);
      multiply_add(scores[i % 4], queries[i / 4], {}, piece);
    }

    const auto position = [&](int i) {
      return index * kPageTokens + token_in_fragment(lane_id() % 4, i);
    };
    float own[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) own[i] = scores[i / 2][i % 2];
    exponentiate(call, position, own);
    const auto weights = Fragment<T>::of([&](int i) { return narrow<T>(own[i]); });

    // A slot that was never written may hold a NaN, which a weight of zero would not hide.
    const Fragment<T> live = Fragment<T>::of([&](int i) {
      using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
      return bit_cast<T>(static_cast<Bits>(position(i) < written ? -1 : 0));
    });
    const auto piece = [&](int i) {
      Fragment<T> fragment =
          value_piece(call.keys.head_size, keys, values, first_value + element_of(i));
#pragma unroll
      for (int word = 0; word < Fragment<T>::kWords; ++word)
        fragment.words[word] &= live.words[word];
      return fragment;
    };
#pragma unroll
    for (int i = 0; i < kSlice / 16; ++i) {
      multiply_add(sums[i], piece(2 * i), piece(2 * i + 1), weights);
    }
  }

  /// Query number `which`, 0 or 1, of those whose sums this lane shares.
  __device__ __forceinline__ static int summed_query(int which) {
    return lane_id() % 4 * 2 + which;
  }

  /// What the lanes that share that query's scores have as `value`.
  __device__ __forceinline__ static float of_summed_query(int which, float value) {
    return __shfl_sync(kAllLanes, value, summed_query(which) * 4);
  }

  /// Calls use(element of the slice, weighted value) for this lane's share of that query.
  template <class Use>
  __device__ __forceinline__ void for_each_sum(int which, const Use& use) const {
#pragma unroll
    for (int i = 0; i < kSlice / 8; ++i) use(element_of(i), sums[i / 2][i % 2 * 2 + which]);
  }

 private:
  /// So many blocks of codes are loaded at once.
  static constexpr int kBatch = 2;

  /// The element in this lane's row of a piece of values. One load of codes brings four
  /// neighbouring rows.
  __device__ __forceinline__ static int element_of(int piece) {
    return Coded ? piece / 4 * 32 + lane_id() / 4 * 4 + piece % 4 : piece * 8 + lane_id() / 4;
  }

  /// Piece `i` of a page's keys. A latent's second half is gathered from among the values.
  __device__ __forceinline__ static Fragment<T> key_piece(int half, const Fragment<T>* keys,
                                                          const Fragment<T>* values, int i) {
    const int first = i / 4 * 32 - half;
    if (!kIsLatent || first < 0) return keys[i * kWarp + lane_id()];
    if (first >= half) return {};
    return Fragment<T>::of([&](int j) {
      return reinterpret_cast<const T*>(
          values)[value_index(i % 4 * 8 + lane_id() / 4, first + lane_id() % 4 * 8 + j)];
    });
  }

  /// This lane's tokens of one element of the values. A latent's first half is among the keys.
  __device__ __forceinline__ static Fragment<T> value_piece(int half, const Fragment<T>* keys,
                                                            const Fragment<T>* values,
                                                            int element) {
    if (!kIsLatent) return values[element * 4 + lane_id() % 4];
    if (element >= 2 * half) return {};
    if (element >= half) return values[(element - half) * 4 + lane_id() % 4];
    return Fragment<T>::of([&](int j) {
      return reinterpret_cast<const T*>(
          keys)[key_index(token_in_fragment(lane_id() % 4, j), element)];
    });
  }

  /// Turns this lane's scores of a page into weights, and rescales what came before.
  template <class Position>
  __device__ __forceinline__ void exponentiate(const AttentionCall& call, const Position& position,
                                               float (&own)[8]) {
    if (call.cap > 0) {
      const Cap cap(call);
#pragma unroll
      for (float& score : own) cap.apply(score);
    }
    float highest = peak;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      // One comparison for both ends saves a register, of which there is none to spare.
      const bool seen =
          static_cast<unsigned>(position(i) - first) < static_cast<unsigned>(end - first);
      own[i] = seen ? own[i] * (call.scale * kLog2E) : -INFINITY;
      highest = fmaxf(highest, own[i]);
    }
    highest = reduce_lanes<4>(highest, Max());
    const float keep = exp2f(peak - highest);
    peak = highest;
    mass *= keep;
#pragma unroll
    for (float& score : own) {
      score = exp2f(score - highest);
      mass += score;
    }
    const float keeps[] = {of_summed_query(0, keep), of_summed_query(1, keep)};
#pragma unroll
    for (int i = 0; i < kSlice / 4; ++i) sums[i / 4][i % 4] *= keeps[i % 2];
  }

  /// Scales fold into the queries and the weights, so levels go to the tensor cores as they are.
  /// Lane l has the scores of the tokens from l % 4 * 8 on.
  __device__ __forceinline__ void add_coded(const AttentionCall& call, int page, int kv_head,
                                            int index) {
    const kv::Head keys = call.coded.head(call.keys, kv::Part::kKeys, page, kv_head);
    const kv::Head values = call.coded.head(call.keys, kv::Part::kValues, page, kv_head);
    const int quad = lane_id() % 4 * 8;
    const kv::Levels value_scales = load_fragment(values.value_scales() + quad);
    float offsets[4] = {};
    float scores[kPageTokens / 8][4] = {};
#pragma unroll
    for (int batch = 0; batch < HeadSize / kv::kBlockSide; batch += kBatch) {
      kv::Levels scaled[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int at = held_block(keys, batch + i) * kv::kBlockSide + quad;
        multiply_add(offsets, queries[batch + i], {},
                     converted(load_fragment(keys.key_zeros() + at)));
        scaled[i] = kv::times_key_scales(queries[batch + i],
                                         *reinterpret_cast<const uint2*>(keys.key_scales() + at));
      }
      for_each_pair(keys, batch, [&](int i, const kv::Levels& even, const kv::Levels& odd) {
        multiply_add(scores[i % 2 * 2], scaled[i / 2], {}, even);
        multiply_add(scores[i % 2 * 2 + 1], scaled[i / 2], {}, odd);
      });
    }

    float own[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) own[i] = scores[i % 4][i / 4] + offsets[0];
    exponentiate(
        call, [&](int i) { return index * kPageTokens + quad + i; }, own);
    const auto weights =
        kv::Levels::of([&](int i) { return narrow<BFloat16>(own[i] * widen(value_scales[i])); });
#pragma unroll
    for (int batch = 0; batch < kSlice / kv::kBlockSide; batch += kBatch) {
      for_each_pair(values, first_value / kv::kBlockSide + batch,
                    [&](int i, const kv::Levels& even, const kv::Levels& odd) {
                      multiply_add(sums[2 * batch + i], even, odd, weights);
                    });
    }
  }

  /// A smaller head reads its last block again: its queries are zero there, and its sums unused.
  __device__ __forceinline__ static int held_block(const kv::Head& head, int block) {
    return min(block, head.size / kv::kBlockSide - 1);
  }

  /// Calls use(i, piece 2i, piece 2i + 1) for a batch of blocks, which have four pieces each.
  template <class Use>
  __device__ __forceinline__ static void for_each_pair(const kv::Head& head, int first,
                                                       const Use& use) {
    head.with_code([&](auto code) {
      kv::BlockFragment<decltype(code)> shares[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) shares[i].load(head, held_block(head, first + i));
#pragma unroll
      for (int i = 0; i < 2 * kBatch; ++i) {
        use(i, shares[i / 2].row(code, i % 2 * 2), shares[i / 2].row(code, i % 2 * 2 + 1));
      }
    });
  }

  __device__ __forceinline__ static Fragment<T> converted(const kv::Levels& fragment) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      return fragment;
    } else {
      return Fragment<T>::of([&](int i) { return narrow<T>(widen(fragment[i])); });
    }
  }
};

}  // namespace tare::cuda
