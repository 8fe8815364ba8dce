// What the CPU's matmul does with one row's sums over one panel.
#if defined(TARE_KERNELS_MATMUL_CPU_EPILOGUE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TARE_KERNELS_MATMUL_CPU_EPILOGUE_INL_H
#undef TARE_KERNELS_MATMUL_CPU_EPILOGUE_INL_H
#else
#define TARE_KERNELS_MATMUL_CPU_EPILOGUE_INL_H
#endif

#include "kernels/matmul/call.h"
#include "kernels/rows/cpu/activation-inl.h"
#include "kernels/rows/cpu/norm_rope-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tare::HWY_NAMESPACE {

/// The sums at even places, and those at odd ones, of two vectors.
HWY_INLINE void split_pairs(const float* pairs, Floats& even, Floats& odd) {
  const Floats lower = load(pairs);
  const Floats upper = load(pairs + kLanes);
  even = hn::ConcatEven(kFloats, upper, lower);
  odd = hn::ConcatOdd(kFloats, upper, lower);
}

HWY_INLINE void finish_head(const NormRopeCalls& heads, int row, int column, const float* sums) {
  const NormRopeCall& call = call_for_column(heads, column);
  const int head = column / call.group_size;
  const int first = column % call.group_size;
  if (call.rope_table.data == nullptr) return deliver(call, row, head, first, {sums, kPanelRows});
  constexpr int kPairs = kPanelRows / 2;
  float halves[2][kPairs];
  for (int i = 0; i < kPairs; i += kLanes) {
    Floats a;
    Floats b;
    split_pairs(sums + int64_t{2} * i, a, b);
    rotate_pair(call, row, first / 2 + i, a, b);
    store(a, halves[0] + i);
    store(b, halves[1] + i);
  }
  deliver(call, row, head, first / 2, halves[0]);
  deliver(call, row, head, (first + call.group_size) / 2, halves[1]);
}

/// Asks early to own the lines that `finish` will write. Other cores hold them from their last use,
/// and a worker cannot take its next task until its stores are done.
HWY_INLINE void claim_output(const MatmulArguments& call, int row, int panel) {
  if (call.heads.count > 0) return;
  const int span = call.gate != Activation::kNone ? kPanelRows / 2 : kPanelRows;
  const float* first = call.out.row(row) + int64_t{panel} * span;
  for (int i = 0; i < span; i += kCacheLine / 4) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
    asm volatile("prefetchw %0" : : "m"(first[i]));
#else
    __builtin_prefetch(first + i, 1);
#endif
  }
}

inline HWY_NOINLINE void finish(const MatmulArguments& call, int row, int panel, float* sums) {
  const bool gated = call.gate != Activation::kNone;
  const int span = gated ? kPanelRows / 2 : kPanelRows;
  const int first = panel * span;
  const int width = std::min(span, call.out.width - first);
  if (call.bias != nullptr) {
    const float* bias = call.bias + int64_t{panel} * kPanelRows;
    for (int i = 0; i < (gated ? 2 * width : width); ++i) sums[i] += bias[i];
  }
  if (call.addend.data != nullptr) {
    const float* addend = call.addend.row(row) + int64_t{panel} * kPanelRows;
    for (int i = 0; i < (gated ? 2 * width : width); ++i) sums[i] += addend[i];
  }
  if (call.heads.count > 0) return finish_head(call.heads, row, first, sums);
  for (int i = 0; i < width; i += kLanes) {
    Floats value = load(sums + i);
    if (gated) {
      Floats gate;
      split_pairs(sums + int64_t{2} * i, gate, value);
      value = hn::Mul(activate(call.gate, gate), value);
    }
    value = activate(call.activation, hn::Mul(value, splat(call.scale)));
    if (call.residual.data != nullptr) {
      value = hn::Add(value, load(call.residual.row(row) + first + i, width - i));
    }
    store(value, call.out.row(row) + first + i, width - i);
  }
}

}  // namespace tare::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
