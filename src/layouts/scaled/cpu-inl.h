// The SIMD decoder of scaled integers and FP8. It reads whole blocks of 32 columns.
#if defined(TARE_LAYOUTS_SCALED_CPU_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TARE_LAYOUTS_SCALED_CPU_INL_H
#undef TARE_LAYOUTS_SCALED_CPU_INL_H
#else
#define TARE_LAYOUTS_SCALED_CPU_INL_H
#endif

#include "core/dot-inl.h"
#include "device/cpu.h"
#include "layouts/dense/cpu-inl.h"
#include "layouts/scaled/panels.h"

HWY_BEFORE_NAMESPACE();
namespace tare::HWY_NAMESPACE {

constexpr hn::ScalableTag<uint16_t> kHalves;
constexpr hn::Half<hn::ScalableTag<uint16_t>> kHalvesOfPart;

HWY_INLINE Floats widen_f16(hn::Vec<hn::Half<hn::ScalableTag<uint16_t>>> bits) {
  const hn::Rebind<hwy::float16_t, hn::ScalableTag<float>> halves;
  return hn::PromoteTo(kFloats, hn::BitCast(halves, bits));
}

/// The most columns that are summed before they meet their scale. As integers, they fit 32 bits.
constexpr int kMostRunColumns = 128;

/// Of a run, which never crosses a group's end. Only a row's last may be shorter.
inline int run_columns(const ScaledPlanes& matrix) {
  const int group = matrix.scaling().group_columns;
  return group >= matrix.shape().columns ? kMostRunColumns
                                         : std::min(group & -group, kMostRunColumns);
}

/// A cursor over the codes of a panel.
template <class Code>
struct ScaledCodes {
  static constexpr int kPlanes = ScaledPlanes::kPlanes;
  /// The bytes of a block in each plane.
  static constexpr int kStep = kPanelRows * kGroupColumns * Code::kBits / 8 / kPlanes;

  const std::byte* next;
  int64_t plane_bytes;

  HWY_INLINE void skip(int columns) { next += int64_t{columns} * (kStep / kGroupColumns); }

  /// A vector of a unit of integers. Its 16-bit lanes hold a row's even and odd columns in turn.
  [[nodiscard]] HWY_INLINE hn::Vec<hn::ScalableTag<uint16_t>> word(int index, int part) const {
    return hn::Load(kHalves, reinterpret_cast<const uint16_t*>(address(index, part)));
  }

  /// Asks for what lies ahead of that vector and the next.
  HWY_INLINE void fetch_ahead(int index, int part) const {
    prefetch(address(index, part), kPrefetchBytes, 2 * kVectorBytes);
  }

  /// As a reader of at most a run, it gives integers as they are, and 1 / 256 of the values of FP8.
  template <class Use>
  HWY_INLINE void read(int columns, const Use& use) const {
    if constexpr (Code::kIsFloat) {
      HWY_ALIGN Float16 halves[kMostRunColumns][kPanelRows];
      read_floats<1>(columns, halves,
                     [&](int column, int part, Floats values, int /*half*/)
                         TARE_SIMD_LAMBDA { use(column, part, values); });
    } else {
      read_integers(columns, use);
    }
  }

  /// Reads FP8 from so many `Pieces` side by side, each of so many columns. It calls use(column in
  /// the piece, part, values, piece), and leaves a dense panel in `halves`.
  ///
  /// Codes go there a turn before they are widened, so that their stores are done. Widening from
  /// registers would need shuffles, and is half as fast on Zen 3.
  template <int Pieces, class Use>
  HWY_INLINE void read_floats(int columns, Float16 (*halves)[kPanelRows], const Use& use) const {
    constexpr int kTurnColumns = 2 * kPlanes;
    const auto convert = [&](int64_t first, int plane) TARE_SIMD_LAMBDA {
      to_halves(next + plane * plane_bytes + first * (kPanelRows / kPlanes),
                halves + first + 2 * plane);
    };
#pragma GCC unroll 8
    for (int i = 0; i < Pieces * kPlanes; ++i) convert(i % Pieces * columns, i / Pieces);
#pragma GCC unroll 1
    for (int64_t turn = 0; turn < columns; turn += kTurnColumns) {
#pragma GCC unroll 8
      for (int i = 0; i < Pieces * kPlanes; ++i) {
        const int piece = i % Pieces;
        const int plane = i / Pieces;
        const int64_t first = piece * columns + turn;
        if (turn + kTurnColumns < columns) convert(first + kTurnColumns, plane);
        DenseReader<Float16, 1, true>{halves[first + 2 * plane]}.read(
            2, [&](int column, int part, Floats values)
                   TARE_SIMD_LAMBDA { use(turn + 2 * plane + column, part, values, piece); });
      }
    }
  }

 private:
  [[nodiscard]] HWY_INLINE const std::byte* address(int index, int part) const {
    return next + index % kPlanes * plane_bytes + index / kPlanes * 4 * kPanelRows +
           part * kVectorBytes;
  }

  /// E4M3 has the fields of an F16, less the exponent's top bit, so subnormal numbers stay right.
  HWY_INLINE static void to_halves(const std::byte* unit, Float16 (*columns)[kPanelRows]) {
    prefetch(unit, kPrefetchBytes, 2 * kPanelRows);
#pragma GCC unroll 4
    for (int row = 0; row < kPanelRows; row += 2 * kLanes) {
      const Shorts pairs = hn::Load(kShorts, reinterpret_cast<const int16_t*>(unit) + row);
      const auto put = [&](int column, Shorts high_bytes) TARE_SIMD_LAMBDA {
        const auto bits = hn::BitCast(kHalves, hn::ShiftRight<1>(high_bytes));
        hn::Store(hn::And(bits, hn::Set(kHalves, 0xbf80)), kHalves, &columns[column][row].bits);
      };
      put(0, hn::ShiftLeft<8>(pairs));
      put(1, pairs);
    }
  }

  template <class Use>
  HWY_INLINE void read_integers(int columns, const Use& use) const {
    constexpr int kInWord = 32 / Code::kBits;
#pragma GCC unroll 1
    for (int column = 0; column < columns; ++column) {
      const int shift = column % kInWord / 2 * Code::kBits + column % 2 * 16;
      for (int part = 0; part < kParts; ++part) {
        const Ints words = hn::BitCast(kInts, word(column / kInWord, part));
        const Ints codes =
            hn::And(hn::ShiftRightSame(words, shift), hn::Set(kInts, (1 << Code::kBits) - 1));
        use(column, part, hn::ConvertTo(kFloats, codes));
      }
    }
  }
};

/// A group's record. For each part of a panel, a weight is scale * (what ScaledCodes gives - zero).
template <class Code>
struct GroupScales {
  const std::byte* record;
  int zeros_offset;  ///< Zero if it has none.
  DType scale_type;

  [[nodiscard]] HWY_INLINE Floats scale(int part) const {
    const int row = part * kLanes;
    const Floats stored = [&]() TARE_SIMD_LAMBDA {
      if (scale_type == DType::kF32) return load(reinterpret_cast<const float*>(record) + row);
      const auto bits = hn::LoadU(kHalvesOfPart, reinterpret_cast<const uint16_t*>(record) + row);
      if (scale_type == DType::kF16) return widen_f16(bits);
      return hn::BitCast(kFloats, hn::ShiftLeft<16>(hn::PromoteTo(kWords, bits)));
    }();
    return Code::kIsFloat ? hn::Mul(stored, splat(256)) : stored;
  }

  [[nodiscard]] HWY_INLINE Floats zero(int part) const {
    if (Code::kIsFloat || zeros_offset == 0) return splat(Code::kIsFloat ? 0 : Code::kMiddle);
    const hn::Rebind<uint8_t, hn::ScalableTag<float>> narrow_lanes;
    const auto* points = reinterpret_cast<const uint8_t*>(record) + zeros_offset + part * kLanes;
    return hn::ConvertTo(kFloats, hn::PromoteTo(kInts, hn::LoadU(narrow_lanes, points)));
  }
};

template <class Code>
class ScaledReader {
 public:
  ScaledReader(const ScaledPlanes& matrix, int panel)
      : codes_{matrix.codes(panel), matrix.plane_bytes()},
        record_bytes_(matrix.record_bytes()),
        group_{matrix.record(panel, 0), matrix.scaling().has_zeros ? record_bytes_ - kPanelRows : 0,
               matrix.scaling().scale_type},
        group_columns_(matrix.scaling().group_columns),
        run_columns_(run_columns(matrix)),
        columns_left_(group_columns_) {}

  /// Calls use(first column, width, codes, scales) for each run's share of the next columns.
  template <class Use>
  HWY_INLINE void read_runs(int columns, const Use& use) {
    for (int first = 0; first < columns;) {
      prefetch(group_.record, kPrefetchBytes, 2 * kCacheLine);
      const int width = std::min({run_columns_, columns_left_, columns - first});
      use(first, width, codes_, group_);
      codes_.skip(width);
      first += width;
      columns_left_ -= width;
      if (columns_left_ > 0) continue;
      columns_left_ = group_columns_;
      group_.record += record_bytes_;
    }
  }

  /// The weights as floats, as every reader gives them.
  template <class Use>
  HWY_INLINE void read(int columns, const Use& use) {
    read_runs(columns, [&](int first, int width, ScaledCodes<Code> codes,
                           const GroupScales<Code>& group) TARE_SIMD_LAMBDA {
      Floats scales[kParts];
      Floats zeros[kParts];
      for (int part = 0; part < kParts; ++part) {
        scales[part] = group.scale(part);
        zeros[part] = group.zero(part);
      }
      codes.read(width, [&](int column, int part, Floats values) TARE_SIMD_LAMBDA {
        use(first + column, part, hn::Mul(hn::Sub(values, zeros[part]), scales[part]));
      });
    });
  }

 private:
  ScaledCodes<Code> codes_;
  int record_bytes_;
  GroupScales<Code> group_;
  int group_columns_;
  int run_columns_;
  int columns_left_;  ///< In this group.
};

template <class Code>
HWY_INLINE ScaledReader<Code> reader_of(const ScaledPanels<Code>& matrix, int panel) {
  return {matrix, panel};
}

template <class Hold>
void pack_scaled(dev::Cpu& device, const TensorSource& source, Weights /*weights*/,
                 const Hold& hold) {
  if (!source.encoding.is_scaled()) return;
  with_scaled_code(source.encoding.format, [&]<class Code>(Code) {
    hold(ScaledPanels<Code>(source, device.pool, device.weights));
  });
}

}  // namespace tare::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
