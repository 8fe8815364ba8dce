// The probe's kernel. Its arguments are the tasks, what to measure, the rounds, an address, and the
// bytes that each task has there.
static INLINE void run(const i64* a, i64 task, char*) {
  constexpr int kChains = 12;  // Enough to hide the latency of an instruction.
  const i64 rounds = a[2];
  const i64 bytes = a[4];
  char* const memory = reinterpret_cast<char*>(a[3]) + task * bytes;
  if (a[1] == 0) {
    i64 at = 0;
    for (i64 round = 0; round < rounds; ++round) at = *reinterpret_cast<const i64*>(memory + at);
    if (at < 0) store_one(reinterpret_cast<i64*>(memory), at);
    return;
  }
  V<float> sums[kChains];
#pragma GCC unroll 12
  for (int i = 0; i < kChains; ++i) sums[i] = splat(static_cast<float>(i));
  const float* values = reinterpret_cast<const float*>(memory);
  const V<float> factor = splat(*values);
  for (i64 round = 0; a[1] == 1 && round < rounds; ++round) {
#pragma GCC unroll 12
    for (int i = 0; i < kChains; ++i) sums[i] = multiply_add(sums[i], factor, factor);
  }
  for (i64 round = 0; a[1] == 2 && round < rounds; ++round) {
    for (i64 at = 0; at < bytes / 4; at += 8 * kLanes) {
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) sums[i] += load(values + at + i * kLanes);
    }
  }
#pragma GCC unroll 12
  for (int i = 1; i < kChains; ++i) sums[0] += sums[i];
  const float total = fold_lanes(sums[0], [](auto x, auto y) { return x + y; });
  if (total < 0) store_one(reinterpret_cast<float*>(memory), total);
}
KERNEL(5, false)
