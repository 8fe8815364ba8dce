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
constexpr int kWordsAheadBytes = 2048;

struct QuadForm {
  int offset;    ///< A byte is a level plus this.
  int largest;   ///< Of the bytes, which is below 128. Zero: they are signed, and have any value.
  int runs = 1;  ///< Of columns in a group, each with a scale: one or two.
  bool has_mins = false;  ///< If so, the offset is zero and the bytes are not signed.
};

HWY_INLINE Bytes load_word(const WordPanels::Cursor& words, int64_t word, int part) {
  return hn::BitCast(kBytes, hn::Load(kWords, words.at(word, part * kLanes)));
}

/// Asks for `count` words, some way ahead.
HWY_INLINE void prefetch_words(const WordPanels::Cursor& words, int count) {
#pragma GCC unroll 16
  for (int i = 0; i < 2 * count; ++i) {
    prefetch(words.at(i / 2, i % 2 * WordPanels::kHalfRows), kWordsAheadBytes, kCacheLine);
  }
}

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
