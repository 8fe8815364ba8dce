// The GPU's passes over a row of logits. One block takes a row.
#include "core/warp.cuh"
#include "kernels/cuda/kernels.h"
#include "kernels/pick.h"

namespace tare::cuda {
namespace {

constexpr int kMostThreads = 1024;

/// Bits that order as the floats do, with the two zeros equal.
__device__ __forceinline__ uint32_t key_of(float value) {
  const auto bits = bit_cast<uint32_t>(value + 0.0F);
  return bits >> 31 != 0 ? ~bits : bits | 1U << 31;
}

__device__ __forceinline__ float value_of(uint32_t key) {
  return bit_cast<float>(key >> 31 != 0 ? key ^ 1U << 31 : ~key);
}

/// Calls use(token, logit) for this thread's tokens, in rising order, with many loads in flight.
template <class Use>
__device__ __forceinline__ void for_own(Logits row, const Use& use) {
  constexpr int kDepth = 16;
  for (int first = thread_id(); first < row.count; first += kDepth * block_threads()) {
    float logits[kDepth];
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      logits[i] = row.values[min(first + i * block_threads(), row.count - 1)];
    }
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      if (first + i * block_threads() < row.count) use(first + i * block_threads(), logits[i]);
    }
  }
}

/// The highest of the threads' values, with the lowest token among equals. Token -1 has no part.
__device__ Ranked best_of_block(float value, int token) {
  const uint64_t own = uint64_t{key_of(value)} << 32 | ~static_cast<uint32_t>(token);
  const uint64_t best = reduce_block(token < 0 ? 0 : own, Max());
  return {value_of(best >> 32), static_cast<int>(~static_cast<uint32_t>(best))};
}

__device__ __forceinline__ float weight_of(float logit, const Weighing& weighing) {
  return logit >= weighing.floor ? expf((logit - weighing.peak) * weighing.sharpness) : 0;
}

struct Team {
  __device__ static bool leads() { return thread_id() == 0; }

  template <class Use>
  __device__ static void for_each(int count, const Use& use) {
    for (int i = thread_id(); i < count; i += block_threads()) use(i);
    __syncthreads();
  }

  __device__ __noinline__ static Ranked top(Logits row, Ranked after) {
    Ranked own{-INFINITY, -1};
    float poison = 0;  // Zero times a logit is NaN unless the logit is finite.
    for_own(row, [&](int token, float logit) {
      poison = fmaf(logit, 0, poison);
      if (displaces(own, logit, token, after)) own = {logit, token};
    });
    Ranked best = best_of_block(own.value, own.token);
    best.all_finite = reduce_block(poison, Sum()) == 0;
    return best;
  }

  __device__ __noinline__ static float mass(Logits row, Weighing weighing) {
    float sum = 0;
    for_own(row, [&](int, float logit) { sum += weight_of(logit, weighing); });
    return reduce_block(sum, Sum());
  }

  __device__ static int race(Logits row, const Weighing& weighing, const Draw& draw) {
    float record = INFINITY;
    int winner = -1;
    for_own(row, [&](int token, float logit) {
      const float time = race_time(draw, token, weight_of(logit, weighing), record);
      if (time >= record) return;
      record = time;
      winner = token;
    });
    return best_of_block(-record, winner).token;
  }

  /// Finds the key a byte at a time, from the top, by counting.
  __device__ static float kth_largest(Logits row, int k) {
    __shared__ int counts[256];
    uint32_t found = 0;
    for (int shift = 24; shift >= 0; shift -= 8) {
      for_each(256, [&](int digit) { counts[digit] = 0; });
      for_own(row, [&](int, float logit) {
        const uint32_t digits = (key_of(logit) ^ found) >> shift;
        if (digits < 256) atomicAdd(&counts[digits], 1);
      });
      __syncthreads();
      uint32_t digit = 255;
      for (; counts[digit] < k; --digit) k -= counts[digit];
      found |= digit << shift;
      __syncthreads();
    }
    return value_of(found);
  }
};

__global__ void __launch_bounds__(kMostThreads) pick_tokens(SampleCall call, float* scratch) {
  const int row = static_cast<int>(blockIdx.x);
  const Draw draw = call.draws[row];
  wait_for_inputs();
  Team team;
  pick_token(team, {call.logits.row(row), call.logits.width}, draw,
             scratch + int64_t{row} * call.logits.width, call.picks[row]);
}

}  // namespace

void sample(Context& context, const SampleCall& call) {
  const int threads = std::min(kMostThreads, round_up(ceil_div(call.logits.width, 16), kWarp));
  launch(
      context.gpu, pick_tokens, call.logits.count, threads, 0, call,
      context.floats.reserve<float>(context.gpu, int64_t{call.logits.count} * call.logits.width));
}

}  // namespace tare::cuda
