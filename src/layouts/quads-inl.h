// What the SIMD decoders that yield bytes share.
//
// Their reader is a cursor over groups of 32 columns, which may be copied:
//   kForm                a QuadForm
//   start_group()        comes first for each group
//   levels(quad, part)   four columns of rows part * kLanes onwards, a byte each
//   scale(run, part)     a weight is scale * level + min
//   min(run, part)       if the form has them
//   end_group()
#if defined(TARE_LAYOUTS_QUADS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TARE_LAYOUTS_QUADS_INL_H
#undef TARE_LAYOUTS_QUADS_INL_H
#else
#define TARE_LAYOUTS_QUADS_INL_H
#endif

#include "core/dot-inl.h"
#include "layouts/groups.h"
#include "layouts/panel-inl.h"
#include "layouts/quads.h"

HWY_BEFORE_NAMESPACE();
namespace tare::HWY_NAMESPACE {

constexpr int kQuads = kGroupColumns / 4;
/// A core reads four streams fastest on Zen 3, which has AVX2, and two on Zen 5, which has AVX-512.
constexpr int kBandRows = std::max(kLanes, 8);

struct QuadForm {
  int offset;    ///< A byte is a level plus this.
  int largest;   ///< Of the bytes, which is below 128. Zero: they are signed, and have any value.
  int runs = 1;  ///< Of columns in a group, each with a scale: one or two.
  bool has_mins = false;  ///< If so, the offset is zero and the bytes are not signed.
};

/// A word of a panel, and those after it.
class WordCursor {
 public:
  WordCursor(const WordPanels& words, int panel) {
    for (int band = 0; band < kBands; ++band) bands_[band] = words.band(panel, band);
  }

  [[nodiscard]] HWY_INLINE Bytes load(int64_t word, int part) const {
    const int row = part * kLanes;
    return hn::BitCast(
        kBytes, hn::Load(kWords, bands_[row / kBandRows] + word * kBandRows + row % kBandRows));
  }

  /// Asks for `count` words, some way ahead.
  HWY_INLINE void prefetch_words(int count) const {
#pragma GCC unroll 4
    for (const uint32_t* band : bands_) prefetch(band, kPrefetchBytes, count * 4 * kBandRows);
  }

  HWY_INLINE void skip(int64_t words) {
#pragma GCC unroll 4
    for (const uint32_t*& band : bands_) {
      band += words * kBandRows;
      // Otherwise GCC works out each word's address apart, and runs out of registers for them.
      asm("" : "+r"(band));
    }
  }

 private:
  static constexpr int kBands = kPanelRows / kBandRows;

  const uint32_t* bands_[kBands];
};

/// Of each byte, `width` bits move from bit `from` to bit `to`, and the others become zeros.
HWY_INLINE Bytes move_bits(Bytes bytes, int from, int width, int to = 0) {
  if (width == 8) return bytes;
  auto words = hn::BitCast(kWords, bytes);
  words = from < to ? hn::ShiftLeftSame(words, to - from) : hn::ShiftRightSame(words, from - to);
  return hn::And(hn::BitCast(kBytes, words), hn::Set(kBytes, ((1 << width) - 1) << to));
}

}  // namespace tare::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
