// A lane's share of a row of features: 16 bytes, or what is left of them at the row's end.
#pragma once

#include "device/warp.cuh"
#include "kernels/sparse/pattern.h"

namespace tare::cuda {

template <class T>
struct alignas(16) Slice {
  static constexpr int kCount = 16 / sizeof(T);
  using Sum = csr::SumOf<T>;
  T values[kCount];

  __device__ __forceinline__ static bool is_whole(const void* at, int count) {
    return count >= kCount && reinterpret_cast<uintptr_t>(at) % 16 == 0;
  }

  /// Elements past `count`, which may be negative, are zeros.
  __device__ __forceinline__ static Slice load(const T* from, int count) {
    if (is_whole(from, count)) return bit_cast<Slice>(*reinterpret_cast<const uint4*>(from));
    Slice slice;
#pragma unroll
    for (int i = 0; i < kCount; ++i) slice.values[i] = i < count ? from[i] : T{};
    return slice;
  }

  [[nodiscard]] __device__ __forceinline__ Sum operator[](int i) const {
    return csr::to_sum(values[i]);
  }

  /// Rounds and writes the first `count` sums.
  __device__ __forceinline__ static void store(const Sum (&sums)[kCount], T* to, int count) {
    Slice slice;
#pragma unroll
    for (int i = 0; i < kCount; ++i) slice.values[i] = csr::from_sum<T>(sums[i]);
    if (is_whole(to, count)) {
      *reinterpret_cast<uint4*>(to) = bit_cast<uint4>(slice);
      return;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i < count) to[i] = slice.values[i];
    }
  }

  /// Writes them as they are, to a slot.
  __device__ __forceinline__ static void keep(const Sum (&sums)[kCount], Sum* to, int count) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i < count) to[i] = sums[i];
    }
  }

  /// The power of two of lanes that covers so many features, or a whole warp.
  TARE_HOST_DEVICE static int lanes_for(int width) {
    int lanes = 1;
    while (lanes < kWarp && lanes * kCount < width) lanes *= 2;
    return lanes;
  }
};

__device__ __forceinline__ float fused(float a, float b, float c) { return fmaf(a, b, c); }
__device__ __forceinline__ double fused(double a, double b, double c) { return fma(a, b, c); }

}  // namespace tare::cuda
