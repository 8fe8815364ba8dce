// The SIMD decoder of lossless panels.
#if defined(TARE_LAYOUTS_LOSSLESS_CPU_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TARE_LAYOUTS_LOSSLESS_CPU_INL_H
#undef TARE_LAYOUTS_LOSSLESS_CPU_INL_H
#else
#define TARE_LAYOUTS_LOSSLESS_CPU_INL_H
#endif

#include "device/cpu.h"
#include "layouts/lossless/panels.h"
#include "layouts/panel-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tare::HWY_NAMESPACE {

/// Reads whole tiles.
class LosslessReader {
 public:
  LosslessReader(const LosslessPanels& matrix, int panel)
      : table_(matrix.panel(panel).high_bytes.data()),
        tile_(matrix.tile(panel, 0)),
        patch_(matrix.patches(panel)) {}

  void skip(int columns) {
    const int tiles = columns / Layout::kTileColumns;
    tile_.first += int64_t{tiles} * Layout::kPairWeights;
    number_ += tiles;
    while (*patch_ >> 16 < number_) ++patch_;
  }

  template <class Use>
  HWY_INLINE void read(int columns, const Use& use) {
    const Bytes table = hn::LoadDup128(kBytes, table_);
    for (int column = 0; column < columns;
         column += Layout::kTileColumns, tile_.first += Layout::kPairWeights, ++number_) {
#pragma GCC unroll 6
      for (int plane = 0; plane < Layout::Tile::kPlanes; ++plane) {
        prefetch(tile_.first + plane * tile_.stride, kPrefetchBytes, Layout::kPairWeights);
      }
      if (HWY_LIKELY(*patch_ >> 16 != number_)) {
        read_tile<false>(table, nullptr, column, use);
        continue;
      }
      HWY_ALIGN uint8_t fixes[Layout::kTileWeights];
      for (int i = 0; i < Layout::kTileWeights; i += kVectorBytes) {
        hn::Store(hn::Zero(kBytes), kBytes, fixes + i);
      }
      for (; *patch_ >> 16 == number_; ++patch_) fixes[*patch_ >> 8 & 255] = *patch_ & 255;
      read_tile<true>(table, fixes, column, use);
    }
  }

 private:
  using Layout = LosslessPanels;

  template <bool Patched, class Use>
  HWY_INLINE void read_tile(Bytes table, const uint8_t* fixes, int column, const Use& use) const {
    const hn::ScalableTag<uint16_t> shorts;  // x86 cannot shift single bytes.
#pragma GCC unroll 4
    for (int pair = 0; pair < Layout::kPairs; ++pair) {
#pragma GCC unroll 4
      for (int index = 0; index < kParts / 2; ++index) {
        const int at = index * kVectorBytes;
        Bytes codes = hn::Load(kBytes, tile_.codes(pair) + at);
        if (pair % 2 == 1)
          codes = hn::BitCast(kBytes, hn::ShiftRight<4>(hn::BitCast(shorts, codes)));
        Bytes high = hn::TableLookupBytes(table, hn::And(codes, hn::Set(kBytes, 15)));
        if constexpr (Patched) {
          high = hn::Xor(high, hn::Load(kBytes, &fixes[pair * Layout::kPairWeights + at]));
        }
        const Bytes low = hn::Load(kBytes, tile_.low(pair) + at);
        use_slots(hn::InterleaveLower(kBytes, low, high), column + 2 * pair, index, use);
        use_slots(hn::InterleaveUpper(kBytes, low, high), column + 2 * pair + 1, index, use);
      }
    }
  }

  const uint8_t* table_;
  Layout::Tile tile_;
  const Layout::Patch* patch_;
  uint32_t number_ = 0;
};

HWY_INLINE LosslessReader reader_of(const LosslessPanels& matrix, int panel) {
  return {matrix, panel};
}

template <class Hold>
void pack_lossless(dev::Cpu& device, const TensorSource& source, Weights weights,
                   const Hold& hold) {
  if (!source.encoding.is_plain() || source.dtype != DType::kBF16) return;
  if (weights != Weights::kLossless) return;
  if (auto packed = LosslessPanels::pack(source, device.pool, device.weights)) {
    hold(std::move(*packed));
  }
}

}  // namespace tare::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
