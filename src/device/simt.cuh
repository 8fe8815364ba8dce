// The launch call, and the inline PTX that every GPU has. The tests' CUDA emulator has its own
// version of this header, through which the same kernel sources run on a CPU.
#pragma once

#include <cuda_runtime.h>

#include "core/numeric.h"
#include "device/driver/check.h"
#include "device/gpu.h"

namespace tare {

/// The kernel may start before the one before it has finished. Every kernel must therefore call
/// wait_for_inputs() before it writes anything, or reads what any kernel writes.
template <class... Parameters, class... Arguments>
void launch(Gpu& gpu, void (*kernel)(Parameters...), dim3 blocks, int threads, int shared_bytes,
            const Arguments&... arguments) {
  const auto selected = gpu.select();
  if (shared_bytes > 32 << 10) {
    check(
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, gpu.shared_bytes),
        "raising a kernel's shared memory");
  }
  cudaLaunchAttribute early{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = gpu.overlaps_launches ? 1 : 0;
  const cudaLaunchConfig_t config{
      blocks, dim3(threads), static_cast<size_t>(shared_bytes), gpu.stream.get(), &early, 1};
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
}

/// As __syncthreads(), for warps that come to it at different places in their code.
__device__ __forceinline__ void sync_block_from_anywhere() {
  asm volatile("barrier.sync 0;" ::: "memory");
}

/// Lets the next kernel's blocks take whatever room this one leaves.
__device__ __forceinline__ void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ __forceinline__ void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// The launch's `shared_bytes`, aligned as wgmma's swizzles need.
__device__ __forceinline__ std::byte* dynamic_shared() {
  extern __shared__ __align__(1024) uint4 shared_memory[];
  return reinterpret_cast<std::byte*>(shared_memory);
}

/// A pointer into shared memory, as instructions take it.
__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Loads that pass by the first-level cache. They are only for data that no running kernel writes.

__device__ __forceinline__ uint4 load_once(const uint4* from) {
  uint4 value;
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(from));
  return value;
}

__device__ __forceinline__ uint2 load_once(const uint2* from) {
  uint2 value;
  asm volatile("ld.global.nc.L1::no_allocate.v2.u32 {%0,%1}, [%2];"
               : "=r"(value.x), "=r"(value.y)
               : "l"(from));
  return value;
}

/// Asks for 128 bytes to be brought into the second-level cache. That cache is coherent, so this is
/// safe before wait_for_inputs().
__device__ __forceinline__ void prefetch_line(const void* from) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
}

/// A warp asks the same for `bytes`. Both they and the address are multiples of 16.
__device__ __forceinline__ void prefetch_by_warp(const void* from, int bytes) {
  const int lane = threadIdx.x % 32;
#if __CUDA_ARCH__ >= 900
  if (lane == 0 && bytes > 0) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
  }
#else
#pragma unroll 1
  for (int offset = lane * 128; offset < bytes; offset += 32 * 128) {
    prefetch_line(static_cast<const char*>(from) + offset);
  }
#endif
}

/// Starts to copy 16 bytes into shared memory, past the registers and the first-level cache.
__device__ __forceinline__ void copy_async(void* to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from)
               : "memory");
}

/// Makes a group of the copies that this thread has started since the last one.
__device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

/// Waits for all of this thread's groups but the latest `Pending`.
template <int Pending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

/// Byte i of the result is the byte of {low, high} that nibble i of `selector`, below 8, names.
__device__ __forceinline__ uint32_t permute(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t value;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(value) : "r"(low), "r"(high), "r"(selector));
  return value;
}

/// a * b + c on two values of T at once, rounded once.
template <class T = BFloat16>
__device__ __forceinline__ uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t value;
  if constexpr (std::is_same_v<T, BFloat16>) {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(value) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(value) : "r"(a), "r"(b), "r"(c));
  }
  return value;
}

/// Within two units of the last place, and zero for a divisor beyond 2^126.
__device__ __forceinline__ float quotient(float a, float b) { return __fdividef(a, b); }

/// Within two units of the last place, exact at zero, and never a denormal.
__device__ __forceinline__ float power_of_2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

/// Rounds two values to T at once.
template <class T>
__device__ __forceinline__ uint32_t narrow_pair(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, BFloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

/// A warp loads four matrices of 8 x 8 from shared memory. Lane l names the 16 bytes of row l % 8
/// of matrix l / 8, and its word i is word l % 4 of row l / 4 of matrix i.
__device__ __forceinline__ uint4 load_matrices(const void* row) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(shared_address(row)));
  return words;
}

/// The tensor cores' m16n8k16 product of T, added to F32 sums.
template <class T>
__device__ __forceinline__ void mma(float (&sums)[4], uint4 a, uint2 b) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
  } else {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
  }
}

}  // namespace tare
