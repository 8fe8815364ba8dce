// The CUDA decoder of encoded KV pages. Levels go to the tensor cores as BF16.
#pragma once

#include "core/warp.cuh"
#include "formats/kv/code.h"

namespace tare::kv {

using Levels = Octet<BFloat16>;

/// A nibble with its sign flipped, in the mantissa of 128, makes 136 + level.
__device__ __forceinline__ uint32_t halves_of(Int4 /*code*/, uint32_t bits) {
  return multiply_add_pairs((bits & 0x000f000f) ^ 0x43084308, 0x3f803f80, 0xc308c308);
}

template <class Code>
__device__ __forceinline__ uint32_t halves_of(Code code, uint32_t bits) {
  return code.halves(bits);
}

/// A lane's share of a block: eight columns from l % 4 * 8 on, of four rows from l / 4 * 4 on.
template <class Code>
struct BlockShare {
  static constexpr int kRowWords = 4 / Code::kWordPairs;
  uint4 words[kRowWords];

  __device__ __forceinline__ void load(const Head& head, int block) {
    const uint32_t* first = head.word<Code>(0, block * kBlockSide) +
                            (lane_id() % 4 * kRowWords * kBlockSide + lane_id() / 4 * 4);
#pragma unroll
    for (int64_t i = 0; i < kRowWords; ++i) {
      words[i] = *reinterpret_cast<const uint4*>(first + i * kBlockSide);
    }
  }

  [[nodiscard]] __device__ __forceinline__ Levels row(Code code, int index) const {
    Levels levels;
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const uint4 rows = words[pair / Code::kWordPairs];
      const uint32_t word[] = {rows.x, rows.y, rows.z, rows.w};
      levels.words[pair] =
          halves_of(code, word[index] >> pair % Code::kWordPairs * Code::kPairShift);
    }
    return levels;
  }
};

/// `x` times eight scales of keys.
template <class T>
__device__ __forceinline__ Levels times_key_scales(const Octet<T>& x, uint2 scales) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    Levels scaled;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t bytes = permute(i < 2 ? scales.x : scales.y, 0, i % 2 == 0 ? 0x4140 : 0x4342);
      scaled.words[i] = multiply_add_pairs(x.words[i], (bytes + kLeastScale * 0x10001) << 4, 0);
    }
    return scaled;
  } else {
    return Levels::of([&](int i) {
      const auto byte = static_cast<uint8_t>((i < 4 ? scales.x : scales.y) >> i % 4 * 8);
      return narrow<BFloat16>(widen(x[i]) * widen_scale(byte));
    });
  }
}

}  // namespace tare::kv
