// The SIMD decoder of ggml's blocks.
#if defined(TARE_LAYOUTS_GGML_CPU_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TARE_LAYOUTS_GGML_CPU_INL_H
#undef TARE_LAYOUTS_GGML_CPU_INL_H
#else
#define TARE_LAYOUTS_GGML_CPU_INL_H
#endif

#include "device/cpu.h"
#include "layouts/ggml/panels.h"
#include "layouts/quads-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tare::HWY_NAMESPACE {

constexpr QuadForm form_of(const ggml::Type& type) {
  const int runs = kGroupColumns / type.run_columns;
  const int8_t least = std::ranges::min(type.levels);
  const int range =
      type.has_table() ? std::ranges::max(type.levels) - least : (1 << type.codes.bits()) - 1;
  if (range > 127) return {0, 0, runs};
  return {type.codes.zero - least, range, runs, type.has_min()};
}

/// The F16 in the lower half of each word.
HWY_INLINE Floats widen_halves(hn::Vec<hn::ScalableTag<uint32_t>> words) {
  const hn::Rebind<uint16_t, hn::ScalableTag<float>> shorts;
  const hn::Rebind<hwy::float16_t, hn::ScalableTag<float>> halves;
  return hn::PromoteTo(kFloats, hn::BitCast(halves, hn::TruncateTo(shorts, words)));
}

/// Shuffles, each of which makes one byte of every word its highest, above zeros.
alignas(16) constexpr auto kByteToTop = [] {
  std::array<std::array<uint8_t, 16>, 4> shuffles{};
  for (int byte = 0; byte < 4; ++byte) {
    for (int i = 0; i < 16; ++i) shuffles[byte][i] = i % 4 == 3 ? i - 3 + byte : 128;
  }
  return shuffles;
}();

/// Those of a block that has multipliers. They lie apart from its reader, which so fits registers.
struct BlockScales {
  Bytes multipliers[8][kParts];  ///< Signed bytes, four to a word.
  Floats factors[2][kParts];     ///< The scale and the min, over 2^24.
};

/// Of ggml::kTypes[Index].
template <size_t Index>
class BlockReader {
  static constexpr const ggml::Type& kType = ggml::kTypes[Index];

 public:
  static constexpr QuadForm kForm = form_of(kType);

  BlockReader(const ggml::Panels& matrix, int panel, BlockScales& scratch)
      : words_(matrix.words(), panel), spares_(matrix.spares(panel)), scales_(&scratch) {}

  HWY_INLINE void start_group() {
    if (group() == 0) {
      prefetch(spares_, kPrefetchBytes, kPanelRows * kSpare);
      words_.prefetch_words(header_words(kType));
      words_.skip(header_words(kType));
      if constexpr (kType.has_multipliers()) {
#pragma GCC unroll 8
        for (int part = 0; part < kParts; ++part) start_block(part);
      }
    }
    words_.prefetch_words(kBits);
  }

  [[nodiscard]] HWY_INLINE Bytes levels(int quad, int part) const {
    Bytes codes = hn::Zero(kBytes);
#pragma GCC unroll 8
    for (int bit = 0, end = 0; bit < kBits; ++bit) {
      if (bit != end) continue;
      const auto [word, shift, width] = ggml::piece_of(kBits, quad, bit);
      codes = hn::Or(codes, move_bits(words_.load(word, part), shift, width, bit));
      end += width;
    }
    if constexpr (!kType.has_table()) return codes;
    return hn::TableLookupBytes(
        hn::LoadDup128(kBytes, reinterpret_cast<const uint8_t*>(kTable.data())), codes);
  }

  [[nodiscard]] HWY_INLINE Floats scale(int run, int part) const {
    return kType.has_multipliers() ? multiplied(0, run, part) : block_scale(part);
  }

  [[nodiscard]] HWY_INLINE Floats min(int run, int part) const {
    return kType.has_multipliers() ? multiplied(1, run, part) : half_at(kType.min_at, part);
  }

  HWY_INLINE void end_group() {
    words_.skip(kBits);
    ++groups_;
    if (group() == 0) spares_ += int64_t{kPanelRows} * kSpare;
  }

 private:
  static constexpr int kGroups = kType.block_columns / kGroupColumns;
  static constexpr int kBits = kType.codes.bits();
  static constexpr int kSpare = spare_bytes(kType);
  static constexpr int kMultiplierWords = ceil_div(kType.runs() * (kType.has_min() ? 2 : 1), 4);
  static constexpr ggml::Levels kTable = [] {
    ggml::Levels table = kType.levels;
    for (int8_t& level : table) level = static_cast<int8_t>(level + kForm.offset);
    return table;
  }();

  [[nodiscard]] HWY_INLINE unsigned group() const { return groups_ % kGroups; }

  /// Each row's word that has this byte of the block's scales, during the block's first group.
  [[nodiscard]] HWY_INLINE Bytes word_with(int byte, int part) const {
    return words_.load(place_in_header(kType, (byte - words_at(kType)) / 4) - header_words(kType),
                       part);
  }

  /// Some bits of each row's block, which may run on to the end of their word.
  [[nodiscard]] HWY_INLINE auto number_at(ggml::Bits bits, int part) const {
    const int shift = (bits.byte - words_at(kType)) % 4 * 8 + bits.shift;
    return hn::And(hn::ShiftRightSame(hn::BitCast(kWords, word_with(bits.byte, part)), shift),
                   hn::Set(kWords, (1 << bits.width) - 1));
  }

  [[nodiscard]] HWY_INLINE Floats half_at(int byte, int part) const {
    return widen_halves(number_at({byte, 0, 16}, part));
  }

  [[nodiscard]] HWY_INLINE Floats block_scale(int part) const {
    const uint8_t* spares = spares_ + int64_t{part} * kLanes * kSpare;
    if constexpr (kType.has_exponent()) {
      // 2^(e - 127) is the float with the exponent e, but for e = 0. Halving is exact.
      const auto exponents =
          hn::PromoteTo(kInts, hn::Load(hn::Rebind<uint8_t, hn::ScalableTag<float>>(), spares));
      const Ints bits = hn::Max(hn::ShiftLeft<23>(exponents), hn::Set(kInts, 1 << 22));
      return hn::Mul(hn::BitCast(kFloats, bits), splat(0.5F));
    } else if constexpr (kSpare > 0) {
      const hn::Rebind<hwy::float16_t, hn::ScalableTag<float>> halves;
      return hn::PromoteTo(kFloats,
                           hn::Load(halves, reinterpret_cast<const hwy::float16_t*>(spares)));
    } else {
      return half_at(kType.scale_at, part);
    }
  }

  /// One field of four neighbouring multipliers, from bit `up` of each byte on.
  [[nodiscard]] HWY_INLINE Bytes multiplier_field(ggml::Bits first, int part, int up) const {
    if (kType.multipliers.low.run != 1) {
      return move_bits(word_with(first.byte, part), first.shift, first.width, up);
    }
    auto bytes = hn::Zero(kWords);
    for (int i = 0; i < 4; ++i) {
      const auto number = number_at({first.byte, first.shift + i * first.width, first.width}, part);
      bytes = hn::Or(bytes, hn::ShiftLeftSame(number, 8 * i + up));
    }
    return hn::BitCast(kBytes, bytes);
  }

  HWY_INLINE void start_block(int part) {
    scales_->factors[0][part] = hn::Mul(block_scale(part), splat(0x1p-24F));
    if constexpr (kForm.has_mins) {
      scales_->factors[1][part] = hn::Mul(half_at(kType.min_at, part), splat(-0x1p-24F));
    }
#pragma GCC unroll 8
    for (int word = 0; word < kMultiplierWords; ++word) {
      const auto [low, high] = kType.multiplier_at(4 * word);
      Bytes bytes = multiplier_field(low, part, 0);
      if (high.width > 0) bytes = hn::Or(bytes, multiplier_field(high, part, low.width));
      scales_->multipliers[word][part] = hn::Sub(bytes, hn::Set(kBytes, kType.multipliers.zero));
    }
  }

  /// The block's scale, or its min, times the multiplier of a run in this group.
  [[nodiscard]] HWY_INLINE Floats multiplied(int factor, int run, int part) const {
    const unsigned index = group() * kForm.runs + run;
    const Bytes on_top =
        hn::TableLookupBytesOr0(scales_->multipliers[factor * kType.runs() / 4 + index / 4][part],
                                hn::LoadDup128(kBytes, kByteToTop[index % 4].data()));
    return hn::Mul(hn::ConvertTo(kFloats, hn::BitCast(kInts, on_top)),
                   scales_->factors[factor][part]);
  }

  WordCursor words_;
  const uint8_t* spares_;
  unsigned groups_ = 0;
  BlockScales* scales_;
};

/// The type is known only when running, so that all of them share one matrix's code.
struct BlockPanel {
  const ggml::Panels& matrix;
  int panel;
};

inline BlockPanel reader_of(const ggml::Panels& matrix, int panel) { return {matrix, panel}; }

template <class Hold>
void pack_ggml(dev::Cpu& device, const TensorSource& source, Weights /*weights*/,
               const Hold& hold) {
  if (const ggml::Type* type = ggml::find_type(source.encoding.format)) {
    hold(ggml::Panels(*type, source, device.pool, device.weights, kBandRows));
  }
}

}  // namespace tare::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
