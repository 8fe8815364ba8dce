// KV pages on a GPU. A head is laid out as the tensor cores' operands, so that a warp loads each
// 8 x 32 piece of it in one stroke, straight into registers.
#pragma once

#include "device/warp.cuh"
#include "kernels/attention/attention.h"

namespace tare::cuda {

static_assert(kPageTokens == 32 && kMaxHeadSize == 512);

/// Zeros pad a head to one of the sizes that attention is compiled for.
TARE_HOST_DEVICE int padded_head_size(const Cache& cache) {
  const int size = cache.head_size;
  if (cache.is_latent) return size;
  return size <= 64 ? 64 : size <= 128 ? 128 : size <= 256 ? 256 : kMaxHeadSize;
}

/// Calls use<T, HeadSize>() with the cache's type and padded size.
template <class Use>
void with_type_and_size(const Cache& cache, const Use& use) {
  with_type(cache.dtype, [&]<class T>(T) {
    const int size = padded_head_size(cache);
    if (size == 64) return use.template operator()<T, 64>();
    if (size == 128) return use.template operator()<T, 128>();
    if (size == 256) return use.template operator()<T, 256>();
    return use.template operator()<T, kMaxHeadSize>();
  });
}

TARE_HOST_DEVICE int head_bytes(const Cache& cache) {
  return kPageTokens * padded_head_size(cache) * bytes_of(cache.dtype);
}

__device__ __forceinline__ std::byte* page_start(const Cache& cache, int page) {
  return static_cast<std::byte*>(cache.data) + page * cache.page_stride;
}

__device__ __forceinline__ std::byte* head_in_page(const Cache& cache, int page, int head) {
  return page_start(cache, page) + int64_t{head} * head_bytes(cache);
}

/// Keys are [32 elements of the head][token][element].
TARE_HOST_DEVICE int key_index(int token, int element) {
  return (element / 32 * kPageTokens + token) * 32 + element % 32;
}

/// The token of element `i` in the fragment of lanes 4n + `quad_lane`: where that lane's scores
/// fall.
__device__ __forceinline__ int token_in_fragment(int quad_lane, int i) {
  return i / 2 * 8 + quad_lane * 2 + i % 2;
}

/// A token's place in the order of token_in_fragment. This is its own inverse.
TARE_HOST_DEVICE int token_slot(int token) { return token % 8 / 2 * 8 + token / 8 * 2 + token % 2; }

/// Values are [element][slot].
TARE_HOST_DEVICE int value_index(int token, int element) {
  return element * kPageTokens + token_slot(token);
}

}  // namespace tare::cuda
