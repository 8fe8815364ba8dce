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
  const int least = std::ranges::min(type.levels);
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

/// Of ggml::kTypes[Index].
template <size_t Index>
class BlockReader {
  static constexpr const ggml::Type& kType = ggml::kTypes[Index];

 public:
  static constexpr QuadForm kForm = form_of(kType);

  BlockReader(const ggml::Panels& matrix, int panel)
      : words_(matrix.words(panel)), spares_(matrix.spares(panel)) {}

  HWY_INLINE void start_group() {
    constexpr int kShare = ceil_div(words_in(kType), kGroups);
    prefetch_words(words_, words_in(kType) + group() * kShare,
                   kShare);  // Blocks are read out of order.
    if (group() != 0) return;
    if constexpr (kSpare > 0) prefetch(spares_, kPrefetchBytes, kPanelRows * kSpare);
    if constexpr (kType.has_multipliers()) {
      for (int part = 0; part < kParts; ++part) multiply_scales(part);
    }
  }

  [[nodiscard]] HWY_INLINE QuadGroup decode(int part) const {
    QuadGroup decoded;
#pragma GCC unroll 8
    for (int quad = 0; quad < kQuads; ++quad) decoded.quads[quad] = levels(quad, part);
#pragma GCC unroll 2
    for (int run = 0; run < kForm.runs; ++run) {
      if constexpr (kType.has_multipliers()) {
        const int index = group() * kForm.runs + run;
        decoded.scales[run] = load(&products_[index][int64_t{part} * kLanes]);
        if (kForm.has_mins)
          decoded.mins[run] = load(&products_[kType.runs() + index][int64_t{part} * kLanes]);
      } else {
        decoded.scales[run] = scale(part);
        if (kForm.has_mins) decoded.mins[run] = half_at(kType.min_at, part);
      }
    }
    return decoded;
  }

  HWY_INLINE void end_group() {
    ++groups_;
    if (group() != 0) return;
    words_.skip(words_in(kType));
    spares_ += int64_t{kPanelRows} * kSpare;
  }

 private:
  static constexpr int kGroups = kType.block_columns / kGroupColumns;
  static constexpr int kSpare = spare_bytes(kType);
  static constexpr int kProducts = kType.runs() * (kType.has_min() ? 2 : 1);
  static constexpr ggml::Levels kTable = [] {
    ggml::Levels table = kType.levels;
    for (int8_t& level : table) level = static_cast<int8_t>(level + kForm.offset);
    return table;
  }();

  [[nodiscard]] HWY_INLINE int group() const { return static_cast<int>(groups_ % kGroups); }

  /// Each row's word that has this byte of the block.
  [[nodiscard]] HWY_INLINE Bytes word_with(int byte, int part) const {
    return load_word(words_, static_cast<unsigned>(byte - words_at(kType)) / 4, part);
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

  [[nodiscard]] HWY_INLINE Floats scale(int part) const {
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

  HWY_INLINE void multiply_scales(int part) {
    const Floats of_block[2] = {scale(part),
                                kForm.has_mins ? hn::Neg(half_at(kType.min_at, part)) : splat(0)};
#pragma GCC unroll 32
    for (int index = 0; index < kProducts; ++index) {
      const auto [low, high] = kType.multiplier_at(index);
      Ints multiplier = hn::BitCast(kInts, number_at(low, part));
      if (low.width == 8) multiplier = hn::ShiftRight<24>(hn::ShiftLeft<24>(multiplier));
      if (high.width > 0) {
        multiplier = hn::Or(
            multiplier, hn::ShiftLeftSame(hn::BitCast(kInts, number_at(high, part)), low.width));
      }
      multiplier = hn::Sub(multiplier, hn::Set(kInts, kType.multipliers.zero));
      store(hn::Mul(hn::ConvertTo(kFloats, multiplier), of_block[index / kType.runs()]),
            &products_[index][int64_t{part} * kLanes]);
    }
  }

  /// One field of a quad's codes, from bit `up` of each byte on.
  [[nodiscard]] HWY_INLINE Bytes field_of(const ggml::Field& field, int quad, int part,
                                          int up) const {
    const ggml::Bits start = field.at(group() * kGroupColumns);
    const ggml::Bits bits = field.at(4 * quad);
    if (field.run == 1) {
      // A word has one bit of each of the 32 codes. Its byte for this quad goes to all four.
      const auto firsts = hn::And(hn::Iota(kBytes, 0), hn::Set(kBytes, 12));
      const Bytes spread = hn::TableLookupBytes(word_with(bits.byte, part),
                                                hn::Add(firsts, hn::Set(kBytes, quad / 2)));
      const auto is_set =
          hn::TestBit(spread, hn::BitCast(kBytes, hn::Set(kWords, 0x08040201U << bits.shift)));
      return hn::IfThenElseZero(is_set, hn::Set(kBytes, 1 << up));
    }
    WordPanels::Cursor words = words_;
    words.skip(static_cast<unsigned>(start.byte - words_at(kType)) / 4);
    const Bytes word = load_word(words, (bits.byte - field.offset) / 4, part);
    if (field.width == 8) return word;
    const Bytes low = bits_in_bytes(word, start.shift + bits.shift, (1 << field.width) - 1);
    return hn::BitCast(kBytes, hn::ShiftLeftSame(hn::BitCast(kWords, low), up));
  }

  [[nodiscard]] HWY_INLINE Bytes levels(int quad, int part) const {
    const Bytes low = field_of(kType.codes.low, quad, part, 0);
    if constexpr (kType.has_table()) {
      return hn::TableLookupBytes(
          hn::LoadDup128(kBytes, reinterpret_cast<const uint8_t*>(kTable.data())), low);
    } else if constexpr (kType.codes.high.width > 0) {
      return hn::Or(low, field_of(kType.codes.high, quad, part, kType.codes.low.width));
    } else {
      return low;
    }
  }

  WordPanels::Cursor words_;
  const uint8_t* spares_;
  unsigned groups_ = 0;
  HWY_ALIGN float products_[kProducts]
                           [kPanelRows];  // Of the block's multipliers with its scale and min.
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
    hold(ggml::Panels(*type, source, device.pool, device.weights));
  }
}

}  // namespace tare::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
