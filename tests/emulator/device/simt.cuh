// The emulator's src/device/simt.cuh, with as much of CUDA C++ as the kernels use. It shows their
// logic and many of their races, but not their speed.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <stdexcept>
#include <utility>

#include "core/numeric.h"
#include "device/gpu.h"
#include "emulator/fibers.h"
#include "emulator/tensor_cores.h"

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): CUDA's own names
#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __grid_constant__
#define __shared__ static thread_local
#define threadIdx (tare::emulator::position().thread)
#define blockIdx (tare::emulator::position().block)
#define blockDim (tare::emulator::position().block_size)
#define gridDim (tare::emulator::position().grid_size)

namespace tare {

using dim3 = emulator::Dim3;
using std::max;
using std::min;

struct alignas(8) uint2 {
  uint32_t x, y;
};

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

struct alignas(16) float4 {
  float x, y, z, w;
};

inline void __syncthreads() { emulator::meet_block(); }
inline void __syncwarp() { emulator::meet_warp({}); }
inline void __threadfence() {}

template <class T>
T __shfl_sync(unsigned /*lanes*/, T value, unsigned lane) {
  emulator::Offer offer{};
  memcpy(offer.data(), &value, sizeof value);
  memcpy(&value, emulator::meet_warp(offer)[lane].data(), sizeof value);
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned lanes, T value, unsigned distance) {
  return __shfl_sync(lanes, value, threadIdx.x % 32 ^ distance);
}

template <class T>
T __ldg(const T* from) {
  return *from;
}

template <class T>
T atomicAdd(T* to, std::type_identity_t<T> value) {
  return std::exchange(*to, *to + value);
}

template <class T>
T atomicMax(T* to, std::type_identity_t<T> value) {
  return std::exchange(*to, std::max(*to, value));
}

inline int __popc(uint32_t bits) { return std::popcount(bits); }

inline uint32_t __funnelshift_rc(uint32_t low, uint32_t high, uint32_t shift) {
  return (uint64_t{high} << 32 | low) >> std::min(shift, 32U);
}

inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, uint32_t shift) {
  return __funnelshift_rc(low, high, shift % 32);
}

inline uint32_t atomicInc(uint32_t* to, uint32_t last) {
  return std::exchange(*to, *to >= last ? 0 : *to + 1);
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

template <class... Parameters, class... Arguments>
void launch(Gpu& gpu, void (*kernel)(Parameters...), dim3 blocks, int threads, int shared_bytes,
            const Arguments&... arguments) {
  if (shared_bytes > gpu.shared_bytes) throw std::logic_error("too much shared memory");
  emulator::submit(
      [=] { emulator::run_grid(blocks, threads, shared_bytes, [&] { kernel(arguments...); }); });
}

inline void sync_block_from_anywhere() { emulator::meet_block(); }
inline void admit_next_kernel() {}
inline void wait_for_inputs() { emulator::position().has_waited = true; }
inline std::byte* dynamic_shared() { return emulator::position().shared; }
inline uint32_t shared_address(const void* pointer) {
  return static_cast<const std::byte*>(pointer) - dynamic_shared();
}

inline void prefetch_line(const void* /*from*/) {}
inline void prefetch_by_warp(const void* from, int bytes) {
  if (bytes < 0 || (std::bit_cast<uintptr_t>(from) | bytes) % 16 != 0) {
    emulator::trap("a prefetch is misaligned");
  }
}

/// The destination is spoilt at once, and the bytes land as late as they may.
inline void copy_async(void* to, const void* from) {
  if ((std::bit_cast<uintptr_t>(to) | std::bit_cast<uintptr_t>(from)) % 16 != 0) {
    emulator::trap("a copy is misaligned");
  }
  memset(to, 0xff, 16);
  emulator::copies_of_thread().start([to, from] { memcpy(to, from, 16); });
}
inline void commit_copies() { emulator::copies_of_thread().commit(); }
template <int Pending>
void wait_for_copies() {
  emulator::copies_of_thread().finish(Pending);
}

template <class T>
T load_once(const T* from) {
  return *from;
}

inline uint32_t permute(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) {
    const uint32_t nibble = selector >> 4 * i;
    uint32_t byte = bytes >> 8 * (nibble & 7) & 255;
    if ((nibble & 8) != 0) byte = byte >= 128 ? 255 : 0;  // The instruction spreads the sign.
    result |= byte << 8 * i;
  }
  return result;
}

template <class T = BFloat16>
uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
  const auto half = [&](int shift) {
    const auto value = [&](uint32_t pair) {
      return widen(T{static_cast<uint16_t>(pair >> shift)});
    };
    return uint32_t{narrow<T>(std::fma(value(a), value(b), value(c))).bits} << shift;
  };
  return half(0) | half(16);
}

inline float quotient(float a, float b) { return a / b; }
inline float power_of_2(float x) { return x < -126 ? 0 : std::exp2(x); }

template <class T>
uint32_t narrow_pair(float low, float high) {
  return narrow<T>(low).bits | uint32_t{narrow<T>(high).bits} << 16;
}

inline uint4 load_matrices(const void* row) {
  emulator::Offer offer{};
  memcpy(offer.data(), row, 16);
  const emulator::Offer* rows = emulator::meet_warp(offer) + threadIdx.x % 32 / 4;
  const unsigned word = threadIdx.x % 4;
  return {rows[0][word], rows[8][word], rows[16][word], rows[24][word]};
}

template <class T>
void mma(float (&sums)[4], uint4 a, uint2 b) {
  emulator::mma(kDTypeOf<T>, {a.x, a.y, a.z, a.w, b.x, b.y}, sums);
}

}  // namespace tare
