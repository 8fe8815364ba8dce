// The SIMD decoder of groups. It yields bytes, for integer products.
//
// A code supplies a `QuadDecoder(shared)`. Its decode(words, column, quad, part) takes a group's
// words and the quad's first column, and gives bytes, each a level + kOffset. They are signed if
// that is zero, and otherwise at most 2 * kOffset.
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

template <class Code>
class GroupReader {
 public:
  static constexpr QuadForm kForm{QuadDecoder<Code>::kOffset, 2 * QuadDecoder<Code>::kOffset};

  GroupReader(const GroupPanels<Code>& matrix, int panel)
      : decoder_(matrix.shared()),
        words_(matrix.words(), panel),
        scales_(matrix.scales(panel, 0)) {}

  HWY_INLINE void start_group() const {
    prefetch(scales_, kPrefetchBytes, kPanelRows * sizeof(BFloat16));
    words_.prefetch_words(Code::kBits);
  }

  [[nodiscard]] HWY_INLINE Bytes levels(int quad, int part) const {
    return decoder_.decode(words_, column_ + 4 * quad, quad, part);
  }

  [[nodiscard]] HWY_INLINE Floats scale(int /*run*/, int part) const {
    const hn::Rebind<uint16_t, hn::ScalableTag<float>> halves;
    const auto scales =
        hn::PromoteTo(kWords, hn::Load(halves, &scales_[int64_t{part} * kLanes].bits));
    return hn::BitCast(kFloats, hn::ShiftLeft<16>(scales));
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
        const Floats scales = scale(0, part);
        for (int quad = 0; quad < kQuads; ++quad) {
          const Ints four = hn::BitCast(kInts, levels(quad, part));
          for (int byte = 0; byte < 4; ++byte) {
            const Ints on_top = hn::ShiftLeftSame(four, 24 - 8 * byte);
            const Ints level = hn::Sub(hn::ShiftRight<24>(on_top), hn::Set(kInts, kForm.offset));
            use(left + 4 * quad + byte, part, hn::Mul(hn::ConvertTo(kFloats, level), scales));
          }
        }
      }
    }
  }

 private:
  QuadDecoder<Code> decoder_;
  WordCursor words_;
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
