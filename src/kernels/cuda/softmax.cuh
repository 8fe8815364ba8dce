// A warp's attention over KV pages, one page at a time, with a running softmax.
#pragma once

#include "kernels/cuda/cache.cuh"

namespace tare::cuda {

/// Below every score, and finite, so that a query that has seen nothing yet makes no NaN.
constexpr float kNoPeak = -3e38F;

/// Sixteen queries of one KV head. Lane l has a share of query l / 4 (the upper) and of the one 8
/// further on (the lower). With one half only, the lower ones do not exist.
template <class T, int HeadSize, int Halves>
struct WarpAttention {
  Octet<T> queries[2][HeadSize / 32] = {};
  int first[2] = {};  ///< The positions that each query sees.
  int end[2] = {};
  float peak[2] = {kNoPeak, kNoPeak};  ///< Of the scores, which are scaled for powers of two.
  float mass[2] = {};                  ///< This lane's share of the weights' sum.
  /// Piece n has the weighted values of elements 8n + l % 4 * 2 and + 1: upper, then lower.
  float sums[HeadSize / 8][4] = {};

  __device__ __forceinline__ void set_query(int half, const AttentionCall& call, int row, int head,
                                            int position) {
    const int size = call.keys.head_size;
    const T* query = call.queries.row<T>(row) + head * size;
#pragma unroll
    for (int chunk = 0; chunk < HeadSize / 32; ++chunk) {
      const int at = chunk * 32 + lane_id() % 4 * 8;
      if (size % 8 != 0) {
        queries[half][chunk] =
            Octet<T>::of([&](int i) { return at + i < size ? query[at + i] : T{}; });
      } else if (at < size) {
        queries[half][chunk] = load_octet(query + at);
      }
    }
    first[half] = first_visible(position, call.window);
    end[half] = position + 1;
  }

  /// Page number `index` of a sequence whose positions below `written` are in the cache.
  __device__ __forceinline__ void add_page(const AttentionCall& call, int page, int kv_head,
                                           int index, int written) {
    const auto* keys = reinterpret_cast<const Octet<T>*>(head_in_page(call.keys, page, kv_head));
    const auto* values =
        reinterpret_cast<const Octet<T>*>(head_in_page(call.values, page, kv_head));
    float scores[kPageTokens / 8][4] = {};
#pragma unroll
    for (int i = 0; i < HeadSize / 8; ++i) {
      const Octet<T> piece = keys[i * kWarp + lane_id()];
      multiply_add(scores[i % 4], queries[0][i / 4], queries[1][i / 4], piece);
    }

    const auto position = [&](int i) {
      return index * kPageTokens + token_in_octet(lane_id() % 4, i);
    };
    Octet<T> weights[2] = {};
#pragma unroll
    for (int half = 0; half < Halves; ++half) {
      float own[8];
      float highest = peak[half];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const bool seen = position(i) >= first[half] && position(i) < end[half];
        own[i] = seen ? scores[i / 2][2 * half + i % 2] * (call.scale * kLog2E) : -INFINITY;
        highest = fmaxf(highest, own[i]);
      }
      highest = reduce_lanes<4>(highest, Max());
      const float keep = exp2f(peak[half] - highest);
      peak[half] = highest;
      mass[half] *= keep;
#pragma unroll
      for (float& score : own) {
        score = exp2f(score - highest);
        mass[half] += score;
      }
      weights[half] = Octet<T>::of([&](int i) { return narrow<T>(own[i]); });
#pragma unroll
      for (auto& piece : sums) {
        piece[2 * half] *= keep;
        piece[2 * half + 1] *= keep;
      }
    }

    // A slot that was never written may hold a NaN, which a weight of zero would not hide.
    const Octet<T> live = Octet<T>::of([&](int i) {
      using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
      return bit_cast<T>(static_cast<Bits>(position(i) < written ? -1 : 0));
    });
#pragma unroll
    for (int i = 0; i < HeadSize / 8; ++i) {
      Octet<T> piece = values[i * kWarp + lane_id()];
#pragma unroll
      for (int word = 0; word < Octet<T>::kWords; ++word) piece.words[word] &= live.words[word];
      multiply_add(sums[i], weights[0], weights[1], piece);
    }
  }

  /// Calls use(element, weighted value) for this lane's share of a query.
  template <class Use>
  __device__ __forceinline__ void for_each_sum(int half, const Use& use) const {
#pragma unroll
    for (int i = 0; i < HeadSize / 4; ++i) {
      use(i / 2 * 8 + lane_id() % 4 * 2 + i % 2, sums[i / 2][2 * half + i % 2]);
    }
  }

 private:
  static constexpr float kLog2E = 1.4426950408889634F;
};

}  // namespace tare::cuda
