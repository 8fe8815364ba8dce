// The SIMD decoder of codebook rows, which gives their levels as 16-bit integers.
#if defined(TARE_LAYOUTS_CODEBOOK_CPU_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TARE_LAYOUTS_CODEBOOK_CPU_INL_H
#undef TARE_LAYOUTS_CODEBOOK_CPU_INL_H
#else
#define TARE_LAYOUTS_CODEBOOK_CPU_INL_H
#endif

#include "device/cpu.h"
#include "layouts/codebook/panels.h"
#include "layouts/quads-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tare::HWY_NAMESPACE {

/// A cursor over the blocks of a panel. A weight is row_scales * scales * level.
class CodebookReader {
 public:
  /// Of a word of codes. Each row's two lanes of `pairs[i]` are its columns 2i and 2i + 1.
  struct Levels {
    Shorts pairs[4];
  };

  HWY_INLINE CodebookReader(const codebook::Panels& matrix, int panel)
      : lows_(hn::LoadDup128(kBytes, matrix.level_bytes())),
        highs_(hn::LoadDup128(kBytes, matrix.level_bytes() + 16)),
        type_(&matrix.type()),
        first_(matrix.words(), panel),
        block_(first_) {
    block_.skip(1);
  }

  [[nodiscard]] const codebook::Type& type() const { return *type_; }

  [[nodiscard]] HWY_INLINE Floats row_scales(int part) const {
    return hn::Div(hn::BitCast(kFloats, first_.load(0, part)), splat(type().multiple));
  }

  template <bool HasRunScales>
  [[nodiscard]] HWY_INLINE Floats scales(int run, int part) const {
    const auto word = hn::BitCast(kWords, block_.load(codebook::kCodeWords, part));
    if constexpr (!HasRunScales) return hn::BitCast(kFloats, word);
    const auto moved = run < 3 ? hn::ShiftLeftSame(word, 20 - 8 * run) : hn::ShiftRight<4>(word);
    return hn::Mul(hn::BitCast(kFloats, hn::And(moved, hn::Set(kWords, 0x7f << 20))),
                   splat(codebook::kE4m3Rebias));
  }

  /// NVFP4's have no low bytes.
  template <bool HasRunScales>
  [[nodiscard]] HWY_INLINE Levels levels(int word, int part) const {
    const auto both = hn::BitCast(kWords, block_.load(word, part));
    Levels found;
#pragma GCC unroll 2
    for (int i = 0; i < 2; ++i) {
      const Bytes codes = hn::And(hn::BitCast(kBytes, i == 0 ? both : hn::ShiftRight<4>(both)),
                                  hn::Set(kBytes, 15));
      const Bytes low = HasRunScales ? hn::Zero(kBytes) : hn::TableLookupBytes(lows_, codes);
      const Bytes high = hn::TableLookupBytes(highs_, codes);
      found.pairs[i] = hn::BitCast(kShorts, hn::InterleaveLower(kBytes, low, high));
      found.pairs[i + 2] = hn::BitCast(kShorts, hn::InterleaveUpper(kBytes, low, high));
    }
    return found;
  }

  /// Asks for a run's share of a block that is some way ahead.
  HWY_INLINE void prefetch_run(int run) const {
    WordCursor share = block_;
    share.skip(int64_t{2} * run);
    share.prefetch_words(run + 1 < codebook::kRuns ? 2 : 3);
  }
  HWY_INLINE void end_block() { block_.skip(codebook::kBlockWords); }

 private:
  Bytes lows_;
  Bytes highs_;
  const codebook::Type* type_;
  WordCursor first_;
  WordCursor block_;
};

HWY_INLINE CodebookReader reader_of(const codebook::Panels& matrix, int panel) {
  return {matrix, panel};
}

template <class Hold>
void pack_codebook(dev::Cpu& device, const TensorSource& source, Weights /*weights*/,
                   const Hold& hold) {
  if (const codebook::Type* type = codebook::find_type(source.encoding.format)) {
    hold(codebook::Panels(*type, source, device.pool, device.weights, kBandRows));
  }
}

}  // namespace tare::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
