// KV pages on a GPU. A head is laid out as the tensor cores' operands, so that a warp loads each
// 8 x 32 piece of it in one stroke, straight into registers.
#pragma once

#include "core/warp.cuh"
#include "kernels/calls.h"

namespace tare::cuda {

static_assert(kPageTokens == 32 && kMaxHeadSize == 512);

/// Zeros pad a head to one of the sizes that attention is compiled for.
TARE_HOST_DEVICE int padded_head_size(const Cache& cache) {
  int size = 64;
  while (size < cache.head_size) size *= 2;
  return size;
}

TARE_HOST_DEVICE int head_bytes(const Cache& cache) {
  return kPageTokens * padded_head_size(cache) * bytes_of(cache.dtype);
}

__device__ __forceinline__ std::byte* head_in_page(const Cache& cache, int page, int head) {
  return static_cast<std::byte*>(cache.data) + page * cache.page_stride +
         int64_t{head} * head_bytes(cache);
}

/// Keys are [32 elements of the head][token][element].
TARE_HOST_DEVICE int key_index(int token, int element) {
  return (element / 32 * kPageTokens + token) * 32 + element % 32;
}

/// The token of element `i` in the octet of lanes 4n + `quad_lane`: where that lane's scores fall.
__device__ __forceinline__ int token_in_octet(int quad_lane, int i) {
  return i / 2 * 8 + quad_lane * 2 + i % 2;
}

/// Values are [element][token], with the tokens in the order of token_in_octet.
TARE_HOST_DEVICE int value_index(int token, int element) {
  return element * kPageTokens + token % 8 / 2 * 8 + token / 8 * 2 + token % 2;
}

}  // namespace tare::cuda
