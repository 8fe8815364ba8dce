// A warp's attention over KV pages, one page at a time, with a running softmax.
#pragma once

#include "formats/kv/octets.cuh"
#include "kernels/cuda/cache.cuh"

namespace tare::cuda {

/// Below every score, and finite, so that a query that has seen nothing yet makes no NaN.
constexpr float kNoPeak = -3e38F;

/// How many of a head's values one warp sums. Those of the largest heads would not fit its
/// registers, so each slice of them has a warp of its own, which finds the scores again.
template <int HeadSize>
constexpr int kSliceSize = HeadSize <= 256 ? HeadSize : 128;

/// Sixteen queries of one KV head. Lane l has a share of query l / 4 (the upper) and of the one 8
/// further on (the lower). With one half only, the lower ones do not exist. If `Coded`, the
/// call may have encoded pages too.
template <class T, int HeadSize, int Halves, bool Coded>
struct WarpAttention {
  static constexpr int kSlice = kSliceSize<HeadSize>;

  int first_value;  ///< Of its slice.
  Octet<T> queries[2][HeadSize / 32] = {};
  int first[2] = {};  ///< The positions that each query sees.
  int end[2] = {};
  float peak[2] = {kNoPeak, kNoPeak};  ///< Of the scores, which are scaled for powers of two.
  float mass[2] = {};                  ///< This lane's share of the weights' sum.
  /// Piece n has the weighted values of its columns l % 4 * 2 and + 1: upper, then lower.
  float sums[kSlice / 8][4] = {};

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
    if constexpr (Coded) {
      if (call.coded.is_read(written - 1, index)) return add_coded(call, page, kv_head, index);
    }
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
#pragma unroll
      for (int i = 0; i < 8; ++i) own[i] = scores[i / 2][2 * half + i % 2];
      exponentiate(half, call.scale, position, own);
      weights[half] = Octet<T>::of([&](int i) { return narrow<T>(own[i]); });
    }

    // A slot that was never written may hold a NaN, which a weight of zero would not hide.
    const Octet<T> live = Octet<T>::of([&](int i) {
      using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
      return bit_cast<T>(static_cast<Bits>(position(i) < written ? -1 : 0));
    });
#pragma unroll
    for (int i = 0; i < kSlice / 8; ++i) {
      Octet<T> piece = values[(first_value + element_of(i, lane_id() / 4)) * 4 + lane_id() % 4];
#pragma unroll
      for (int word = 0; word < Octet<T>::kWords; ++word) piece.words[word] &= live.words[word];
      multiply_add(sums[i], weights[0], weights[1], piece);
    }
  }

  /// Calls use(element of the slice, weighted value) for this lane's share of a query.
  template <class Use>
  __device__ __forceinline__ void for_each_sum(int half, const Use& use) const {
#pragma unroll
    for (int i = 0; i < kSlice / 4; ++i) {
      use(element_of(i / 2, lane_id() % 4 * 2 + i % 2), sums[i / 2][2 * half + i % 2]);
    }
  }

 private:
  static constexpr float kLog2E = 1.4426950408889634F;
  static constexpr int kBlocks = HeadSize / kv::kBlockSide;

  /// The element in a column of a piece of `sums`. One load of codes brings four neighbouring rows.
  __device__ __forceinline__ static int element_of(int piece, int column) {
    return Coded ? piece / 4 * 32 + column * 4 + piece % 4 : piece * 8 + column;
  }

  /// Turns this lane's scores of a page into weights, and rescales what came before.
  template <class Position>
  __device__ __forceinline__ void exponentiate(int half, float scale, const Position& position,
                                               float (&own)[8]) {
    float highest = peak[half];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const bool seen = position(i) >= first[half] && position(i) < end[half];
      own[i] = seen ? own[i] * (scale * kLog2E) : -INFINITY;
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
#pragma unroll
    for (auto& piece : sums) {
      piece[2 * half] *= keep;
      piece[2 * half + 1] *= keep;
    }
  }

  /// Scales fold into the queries and the weights, so levels go to the tensor cores as they are.
  /// Lane l has the scores of the tokens from l % 4 * 8 on.
  __device__ __forceinline__ void add_coded(const AttentionCall& call, int page, int kv_head,
                                            int index) {
    const kv::Head keys = call.coded.head(call.keys, kv::Part::kKeys, page, kv_head);
    const kv::Head values = call.coded.head(call.keys, kv::Part::kValues, page, kv_head);
    const int quad = lane_id() % 4 * 8;
    const kv::Levels value_scales = load_octet(values.value_scales() + quad);
    float offsets[4] = {};
    kv::Levels scaled[2][kBlocks] = {};
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const int at = held_block(keys, block) * kv::kBlockSide + quad;
      multiply_add(offsets, queries[0][block], queries[1][block],
                   converted(load_octet(keys.key_zeros() + at)));
      const uint2 scales = *reinterpret_cast<const uint2*>(keys.key_scales() + at);
#pragma unroll
      for (int half = 0; half < Halves; ++half) {
        scaled[half][block] = kv::times_key_scales(queries[half][block], scales);
      }
    }
    float scores[kPageTokens / 8][4] = {};
    for_each_piece<kBlocks>(keys, 0, [&](int block, int row, const kv::Levels& levels) {
      multiply_add(scores[row], scaled[0][block], scaled[1][block], levels);
    });

    kv::Levels weights[2] = {};
#pragma unroll
    for (int half = 0; half < Halves; ++half) {
      float own[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) own[i] = scores[i % 4][2 * half + i / 4] + offsets[half + half];
      exponentiate(
          half, call.scale, [&](int i) { return index * kPageTokens + quad + i; }, own);
      weights[half] =
          kv::Levels::of([&](int i) { return narrow<BFloat16>(own[i] * widen(value_scales[i])); });
    }
    for_each_piece<kSlice / kv::kBlockSide>(
        values, first_value / kv::kBlockSide, [&](int block, int row, const kv::Levels& levels) {
          multiply_add(sums[block * 4 + row], weights[0], weights[1], levels);
        });
  }

  /// A smaller head reads its last block again: its queries are zero there, and its sums unused.
  __device__ __forceinline__ static int held_block(const kv::Head& head, int block) {
    return block < kBlocks / 2 ? block : min(block, head.size / kv::kBlockSide - 1);
  }

  template <int Blocks, class Use>
  __device__ __forceinline__ static void for_each_piece(const kv::Head& head, int first,
                                                        const Use& use) {
    head.with_code([&](auto code) {
      kv::BlockShare<decltype(code)> shares[Blocks];
#pragma unroll
      for (int i = 0; i < Blocks; ++i) shares[i].load(head, held_block(head, first + i));
#pragma unroll
      for (int i = 0; i < 4 * Blocks; ++i) use(i / 4, i % 4, shares[i / 4].row(code, i % 4));
    });
  }

  __device__ __forceinline__ static Octet<T> converted(const kv::Levels& octet) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      return octet;
    } else {
      return Octet<T>::of([&](int i) { return narrow<T>(widen(octet[i])); });
    }
  }
};

}  // namespace tare::cuda
