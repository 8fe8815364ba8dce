// The SIMD decoder of encoded KV pages. It reads their levels as panels: see layouts/panel-inl.h.
#if defined(TARE_KERNELS_ATTENTION_CPU_LEVEL_READER_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TARE_KERNELS_ATTENTION_CPU_LEVEL_READER_INL_H
#undef TARE_KERNELS_ATTENTION_CPU_LEVEL_READER_INL_H
#else
#define TARE_KERNELS_ATTENTION_CPU_LEVEL_READER_INL_H
#endif

#include "codecs/kv/code.h"
#include "core/dot-inl.h"
#include "layouts/panel-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tare::HWY_NAMESPACE {

static_assert(kv::kBlockSide == kPanelRows);

struct LevelPairs {
  Floats first;
  Floats second;
};

// levels_at<Shift>(code, words) is Code::decode(word >> Shift) in each lane. Int4 stays integers.

template <int Shift>
HWY_INLINE LevelPairs levels_at(kv::Fp8 /*code*/, Ints words) {
  const auto top_byte = [](Ints bytes) TARE_SIMD_LAMBDA {
    const auto spread = hn::BitCast(kWords, hn::ShiftRight<4>(bytes));
    return hn::BitCast(kFloats, hn::OrAnd(hn::Set(kWords, kv::Fp8::kLeastExponent), spread,
                                          hn::Set(kWords, 0x87f00000)));
  };
  return {top_byte(hn::ShiftLeft<24 - Shift>(words)), top_byte(hn::ShiftLeft<8 - Shift>(words))};
}

template <int Shift>
HWY_INLINE LevelPairs levels_at(kv::Pq code, Ints words) {
  const auto halves = hn::GatherIndex(kWords, code.book->centroids,
                                      hn::And(hn::ShiftRight<Shift>(words), hn::Set(kInts, 0xff)));
  return {hn::BitCast(kFloats, hn::ShiftLeft<16>(halves)),
          hn::BitCast(kFloats, hn::And(halves, hn::Set(kWords, 0xffff0000)))};
}

/// Reads whole words, and prefetches `ahead` bytes further on.
template <class Code>
struct LevelReader {
  Code code;
  const uint32_t* next;
  int64_t ahead;

  template <class Use>
  HWY_INLINE void read(int columns, const Use& use) {
    for (int column = 0; column < columns; column += 2 * Code::kWordPairs, next += kPanelRows) {
      prefetch(next, ahead, 4 * kPanelRows);
      read_pairs<0>(column, use);
    }
  }

 private:
  template <int Pair, class Use>
  HWY_INLINE void read_pairs(int column, const Use& use) const {
#pragma GCC unroll 8
    for (int64_t part = 0; part < kParts; ++part) {
      const LevelPairs levels = levels_at<Pair * Code::kPairShift>(
          code, hn::BitCast(kInts, hn::LoadU(kWords, next + part * kLanes)));
      use(column, part, levels.first);
      use(column + 1, part, levels.second);
    }
    if constexpr (Pair + 1 < Code::kWordPairs) read_pairs<Pair + 1>(column + 2, use);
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
