// The SIMD decoder of groups. It yields bytes, for integer products.
//
// A code supplies a `QuadDecoder(shared)`. Its decode(words, first column, quads) turns the vectors
// of one group into eight of bytes, each a level + kOffset. They are signed if that is zero, and
// otherwise at most 2 * kOffset.
#if defined(TARE_LAYOUTS_GROUPS_READER_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TARE_LAYOUTS_GROUPS_READER_INL_H
#undef TARE_LAYOUTS_GROUPS_READER_INL_H
#else
#define TARE_LAYOUTS_GROUPS_READER_INL_H
#endif

#include "layouts/groups/panels.h"
#include "layouts/quads-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tare::HWY_NAMESPACE {

template <class Code>
struct QuadDecoder;

/// The two quads in a vector of nibbles.
HWY_INLINE void split_nibbles(Bytes nibbles, uint8_t mask, Bytes* quads) {
  quads[0] = bits_in_bytes(nibbles, 0, mask);
  quads[1] = bits_in_bytes(nibbles, 4, mask);
}

template <class Code>
class GroupReader {
 public:
  static constexpr QuadForm kForm{QuadDecoder<Code>::kOffset, 2 * QuadDecoder<Code>::kOffset};

  GroupReader(const GroupPanels<Code>& matrix, int panel)
      : decoder_(matrix.shared()), words_(matrix.words(panel)), scales_(matrix.scales(panel, 0)) {}

  HWY_INLINE void start_group() const {
    prefetch(scales_, kPrefetchBytes, kPanelRows * sizeof(BFloat16));
    prefetch_words(words_, 0, Code::kBits);
  }

  [[nodiscard]] HWY_INLINE QuadGroup decode(int part) const {
    Bytes words[Code::kBits];
#pragma GCC unroll 8
    for (int word = 0; word < Code::kBits; ++word) words[word] = load_word(words_, word, part);
    QuadGroup group;
    decoder_.decode(words, column_, group.quads);
    const hn::Rebind<uint16_t, hn::ScalableTag<float>> halves;
    const auto scales =
        hn::PromoteTo(kWords, hn::Load(halves, &scales_[int64_t{part} * kLanes].bits));
    group.scales[0] = hn::BitCast(kFloats, hn::ShiftLeft<16>(scales));
    return group;
  }

  HWY_INLINE void end_group() {
    words_.skip(Code::kBits);
    scales_ += kPanelRows;
    column_ += kGroupColumns;
  }

  /// The weights as floats, as every reader gives them.
  template <class Use>
  HWY_INLINE void read(int columns, const Use& use) {
    for (int left = 0; left < columns; left += kGroupColumns, end_group()) {
      for (int part = 0; part < kParts; ++part) {
        const QuadGroup group = decode(part);
        for (int column = 0; column < kGroupColumns; ++column) {
          const Ints on_top =
              hn::ShiftLeftSame(hn::BitCast(kInts, group.quads[column / 4]), 24 - column % 4 * 8);
          const Ints levels = hn::Sub(hn::ShiftRight<24>(on_top), hn::Set(kInts, kForm.offset));
          use(left + column, part, hn::Mul(hn::ConvertTo(kFloats, levels), group.scales[0]));
        }
      }
    }
  }

 private:
  QuadDecoder<Code> decoder_;
  WordPanels::Cursor words_;
  const BFloat16* scales_;
  int column_ = 0;
};

template <class Code>
HWY_INLINE GroupReader<Code> reader_of(const GroupPanels<Code>& matrix, int panel) {
  return {matrix, panel};
}

}  // namespace tare::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
