// The SIMD decoder of sparse panels.
#if defined(TARE_FORMATS_SPARSE_READER_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TARE_FORMATS_SPARSE_READER_INL_H
#undef TARE_FORMATS_SPARSE_READER_INL_H
#else
#define TARE_FORMATS_SPARSE_READER_INL_H
#endif

#include <bit>

#include "formats/panel-inl.h"
#include "formats/sparse/panels.h"

HWY_BEFORE_NAMESPACE();
namespace tare::HWY_NAMESPACE {

/// Reads multiples of kColumnMultiple columns.
template <class T>
class SparseReader {
 public:
  SparseReader(const SparsePanels<T>& matrix, int panel)
      : masks_(reinterpret_cast<const uint8_t*>(matrix.masks(panel))),
        values_{matrix.values(panel, 0), matrix.values(panel, 1)} {}

  template <class Use>
  HWY_INLINE void read(int columns, const Use& use) {
    for (int first = 0; first < columns; first += kStep) {
      prefetch(masks_, kPrefetchBytes, kCacheLine);
      prefetch(values_[0], kPrefetchBytes, kCacheLine);
      prefetch(values_[1], kPrefetchBytes, kCacheLine);
#pragma GCC unroll 4
      for (int column = 0; column < kStep; ++column, masks_ += kPanelRows / 8) {
#pragma GCC unroll 8
        for (int part = 0; part < kParts; ++part) {
          use(first + column, part, expand(kFloats, part * kLanes));
        }
      }
    }
  }

 private:
  static constexpr int kStep = 4;  // Columns in which a half-full stream passes one cache line.

  /// The weights of the current column, from `row` on. Every call takes its stream further.
  template <class Lanes>
  HWY_INLINE hn::Vec<Lanes> expand(Lanes lanes, int row) {
    constexpr int kCount = hn::MaxLanes(Lanes());
    if constexpr (kCount > 8) {
      const auto lower = expand(hn::Half<Lanes>(), row);
      return hn::Combine(lanes, expand(hn::Half<Lanes>(), row + 8), lower);
    } else {
      const size_t mask = masks_[row / 8] >> row % 8 & ((1 << kCount) - 1);
      const T*& next = values_[row / (kPanelRows / 2)];
      const auto* packed = reinterpret_cast<const uint8_t*>(next);
      next += std::popcount(mask);
      if constexpr (std::is_same_v<T, BFloat16>) {
        const hn::Repartition<uint8_t, Lanes> bytes;
        return hn::BitCast(
            lanes, hn::TableLookupBytesOr0(hn::LoadDup128(bytes, packed),
                                           hn::Load(bytes, kSpreadingShuffles<4>[mask].data())));
      } else {
        const hn::FixedTag<uint8_t, 2 * kCount> bytes;
        const auto halves = hn::TableLookupBytesOr0(
            hn::LoadU(bytes, packed), hn::Load(bytes, kSpreadingShuffles<2>[mask].data()));
        return hn::PromoteTo(lanes, hn::BitCast(hn::Rebind<hwy::float16_t, Lanes>(), halves));
      }
    }
  }

  const uint8_t* masks_;
  const T* values_[2];
};

template <class T>
HWY_INLINE SparseReader<T> reader_of(const SparsePanels<T>& matrix, int panel) {
  return {matrix, panel};
}

}  // namespace tare::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
