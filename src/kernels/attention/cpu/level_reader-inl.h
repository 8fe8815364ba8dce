// SIMD decoders of encoded KV pages. They read levels as panels: see layouts/panel-inl.h.
#if defined(TARE_KERNELS_ATTENTION_CPU_LEVEL_READER_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TARE_KERNELS_ATTENTION_CPU_LEVEL_READER_INL_H
#undef TARE_KERNELS_ATTENTION_CPU_LEVEL_READER_INL_H
#else
#define TARE_KERNELS_ATTENTION_CPU_LEVEL_READER_INL_H
#endif

#include "codecs/kv/code.h"
#include "core/shorts-inl.h"
#include "layouts/panel-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tare::HWY_NAMESPACE {

static_assert(kv::kBlockSide == kPanelRows);

/// Reads whole words of Fp8, and prefetches `ahead` bytes further on.
struct Fp8Reader {
  const uint32_t* next;
  int64_t ahead;

  template <class Use>
  HWY_INLINE void read(int columns, const Use& use) {
    for (int column = 0; column < columns; column += 2 * kv::Fp8::kWordPairs, next += kPanelRows) {
      prefetch(next, ahead, 4 * kPanelRows);
#pragma GCC unroll 16
      for (int i = 0; i < kv::Fp8::kWordPairs * kParts; ++i) {
        const int pair = i / kParts;
        const int part = i % kParts;
        const Shorts codes = hn::BitCast(kShorts, hn::LoadU(kWords, next + int64_t{part} * kLanes));
        const Shorts spread = hn::ShiftRight<4>(pair == 0 ? hn::ShiftLeft<8>(codes) : codes);
        // Fp8::halves, in each lane.
        Ints halves =
            hn::BitCast(kInts, hn::OrAnd(hn::Set(kWords, kv::Fp8::halves(0)),
                                         hn::BitCast(kWords, spread), hn::Set(kWords, 0x87f087f0)));
        settle(halves);
        use(column + 2 * pair, part, hn::BitCast(kFloats, hn::ShiftLeft<16>(halves)));
        use(column + 2 * pair + 1, part,
            hn::BitCast(kFloats, hn::And(halves, hn::Set(kInts, -0x10000))));
      }
    }
  }
};

HWY_INLINE Floats load_widened(const BFloat16* from) {
  const hn::Rebind<uint16_t, hn::ScalableTag<float>> halves;
  return hn::BitCast(kFloats,
                     hn::ShiftLeft<16>(hn::PromoteTo(kWords, hn::LoadU(halves, &from->bits))));
}

/// kv::widen_scale in each lane.
HWY_INLINE Floats load_key_scales(const uint8_t* from) {
  const hn::Rebind<uint8_t, hn::ScalableTag<float>> bytes;
  const Ints raised =
      hn::Add(hn::PromoteTo(kInts, hn::LoadU(bytes, from)), hn::Set(kInts, kv::kLeastScale));
  return hn::BitCast(kFloats, hn::ShiftLeft<20>(raised));
}

}  // namespace tare::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
