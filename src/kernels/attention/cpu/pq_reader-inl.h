// The SIMD decoder of product-quantised KV pages, where it differs between targets.
#if defined(TARE_KERNELS_ATTENTION_CPU_PQ_READER_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TARE_KERNELS_ATTENTION_CPU_PQ_READER_INL_H
#undef TARE_KERNELS_ATTENTION_CPU_PQ_READER_INL_H
#else
#define TARE_KERNELS_ATTENTION_CPU_PQ_READER_INL_H
#endif

#include "kernels/attention/cpu/level_reader-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tare::HWY_NAMESPACE {

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3

/// A Codebook's first levels and its second ones. Each fills eight registers, and looking them up
/// there is several times as quick as gathering from memory.
struct PqTable {
  explicit PqTable(const kv::Codebook& book) {
    for (int i = 0; i < kv::Codebook::kCentroids; ++i) {
      levels[0][i] = static_cast<uint16_t>(book.centroids[i]);
      levels[1][i] = static_cast<uint16_t>(book.centroids[i] >> 16);
    }
  }

  /// The levels of one side for the low byte of each 16-bit lane.
  [[nodiscard]] HWY_INLINE Bytes look_up(int side, __m512i codes) const {
    const auto* table = reinterpret_cast<const __m512i*>(levels[side]);
    const __mmask32 odd = _mm512_test_epi16_mask(codes, _mm512_set1_epi16(64));
    const __mmask32 even = _mm512_testn_epi16_mask(codes, _mm512_set1_epi16(64));
    // A permutation takes 64 entries, and leaves the codes in the lanes that it passes over.
    const auto among_128 = [&](const __m512i* from) TARE_SIMD_LAMBDA {
      const __m512i some = _mm512_mask2_permutex2var_epi16(from[0], codes, even, from[1]);
      return _mm512_mask2_permutex2var_epi16(from[2], some, odd, from[3]);
    };
    return {_mm512_mask_blend_epi16(_mm512_test_epi16_mask(codes, _mm512_set1_epi16(128)),
                                    among_128(table), among_128(table + 4))};
  }

  HWY_ALIGN uint16_t levels[2][kv::Codebook::kCentroids];
};

struct PqReader {
  const PqTable* table;
  const uint32_t* next;
  int64_t ahead;

  template <class Use>
  HWY_INLINE void read(int columns, const Use& use) {
    for (int column = 0; column < columns; column += 8, next += kPanelRows) {
      prefetch(next, ahead, 4 * kPanelRows);
      // Levels i and i + 4 of a word come out side by side.
      hn::Vec<hn::ScalableTag<uint32_t>> levels[4][kParts];
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) {
#pragma GCC unroll 2
        for (int part = 0; part < kParts; ++part) {
          auto& both = levels[i % 4][part];
          if (i < 4) {
            const __m512i words = _mm512_loadu_si512(next + int64_t{part} * kLanes);
            both = hn::BitCast(kWords,
                               table->look_up(i % 2, i < 2 ? words : _mm512_srli_epi16(words, 8)));
          }
          use(column + i, part,
              hn::BitCast(kFloats, i < 4 ? hn::ShiftLeft<16>(both)
                                         : hn::And(both, hn::Set(kWords, 0xffff0000))));
        }
      }
    }
  }
};

HWY_INLINE PqReader reader_of(const PqTable& table, const uint32_t* words, int64_t ahead) {
  return {&table, words, ahead};
}

#else

/// Other targets gather from the codebook itself.
struct PqTable {
  explicit PqTable(const kv::Codebook& book) : code{&book} {}

  kv::Pq code;
};

HWY_INLINE auto reader_of(const PqTable& table, const uint32_t* words, int64_t ahead) {
  return LevelReader<kv::Pq>{table.code, words, ahead};
}

#endif

}  // namespace tare::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
