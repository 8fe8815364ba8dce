// The SIMD decoder of scaled integers and FP8. It reads whole blocks of 32 columns.
#if defined(TARE_LAYOUTS_SCALED_CPU_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TARE_LAYOUTS_SCALED_CPU_INL_H
#undef TARE_LAYOUTS_SCALED_CPU_INL_H
#else
#define TARE_LAYOUTS_SCALED_CPU_INL_H
#endif

#include "core/dot-inl.h"
#include "device/cpu.h"
#include "layouts/panel-inl.h"
#include "layouts/scaled/panels.h"

HWY_BEFORE_NAMESPACE();
namespace tare::HWY_NAMESPACE {

constexpr hn::ScalableTag<uint16_t> kHalves;
constexpr hn::Half<hn::ScalableTag<uint16_t>> kHalvesOfPart;

HWY_INLINE Floats widen_f16(hn::Vec<hn::Half<hn::ScalableTag<uint16_t>>> bits) {
  const hn::Rebind<hwy::float16_t, hn::ScalableTag<float>> halves;
  return hn::PromoteTo(kFloats, hn::BitCast(halves, bits));
}

/// A cursor over the codes of a panel.
template <class Code>
struct ScaledCodes {
  static constexpr int kPlanes = ScaledPlanes::kPlanes;
  /// The bytes of a block in each plane.
  static constexpr int kStep = kPanelRows * kGroupColumns * Code::kBits / 8 / kPlanes;

  const std::byte* next;
  int64_t plane_bytes;

  HWY_INLINE void skip(int columns) { next += int64_t{columns} / kGroupColumns * kStep; }

  /// Calls use(number) at each of the next blocks.
  template <class Use>
  HWY_INLINE void visit_blocks(int blocks, const Use& use) {
    for (int number = 0; number < blocks; ++number, next += kStep) {
#pragma GCC unroll 4
      for (int plane = 0; plane < kPlanes; ++plane) {
        prefetch(next + plane * plane_bytes, kPrefetchBytes, kStep);
      }
      use(number);
    }
  }

  /// A vector of a unit of integers. Its 16-bit lanes hold a row's even and odd columns in turn.
  [[nodiscard]] HWY_INLINE hn::Vec<hn::ScalableTag<uint16_t>> word(int index, int part) const {
    const std::byte* unit = next + index % kPlanes * plane_bytes + index / kPlanes * 4 * kPanelRows;
    return hn::Load(kHalves, reinterpret_cast<const uint16_t*>(unit + part * kVectorBytes));
  }

  /// As a reader, it gives integers as they are, and 1 / 256 of the values of FP8.
  template <class Use>
  HWY_INLINE void read(int columns, const Use& use) {
    if constexpr (Code::kIsFloat) {
      read_runs<1>(columns, [&](int column, int part, Floats values, int /*run*/)
                                TARE_SIMD_LAMBDA { use(column, part, values); });
      skip(columns);
    } else {
      visit_blocks(columns / kGroupColumns, [&](int number) TARE_SIMD_LAMBDA {
        read_integers(number * kGroupColumns, use);
      });
    }
  }

  /// Reads FP8 from the next `Runs` runs of so many columns, side by side, and stays where it is.
  /// It calls use(column in the run, part, values, run).
  template <int Runs, class Use>
  HWY_INLINE void read_runs(int columns, const Use& use) const {
    constexpr int kTurnColumns = 2 * kPlanes;
#pragma GCC unroll 1
    for (int column = 0; column < columns; column += kTurnColumns) {
#pragma GCC unroll 2
      for (int run = 0; run < Runs; ++run) {
        const std::byte* turn = next + int64_t{run * columns + column} * (kPanelRows / kPlanes);
        read_floats(reinterpret_cast<const uint8_t*>(turn), column,
                    [&](int at, int part, Floats values)
                        TARE_SIMD_LAMBDA { use(at, part, values, run); });
      }
    }
  }

 private:
  static constexpr uint8_t kExponentBits = 0x87;  ///< Of FP8, with its nibbles swapped.

  /// Byte shuffles make BF16 of a turn's codes, and fewer do if it has no subnormal number or zero,
  /// as most have not. Converting through F16 instead runs at half the speed on Zen 3.
  template <class Use>
  HWY_INLINE void read_floats(const uint8_t* first, int column, const Use& use) const {
#pragma GCC unroll 4
    for (int plane = 0; plane < kPlanes; ++plane) {
      prefetch(first + plane * plane_bytes, kPrefetchBytes, 2 * kPanelRows);
    }
    const auto codes = [&](int plane, int index) TARE_SIMD_LAMBDA {
      return hn::Load(kBytes, first + plane * plane_bytes + index * kVectorBytes);
    };
    const Bytes exponent_bits = hn::Set(kBytes, kExponentBits);
    Bytes least = exponent_bits;
#pragma GCC unroll 16
    for (int i = 0; i < kPlanes * kParts / 2; ++i) {
      least = hn::Min(least, hn::And(codes(i % kPlanes, i / kPlanes), exponent_bits));
    }
    if (HWY_LIKELY(hn::AllFalse(kBytes, hn::Eq(least, hn::Zero(kBytes))))) {
      read_turn<false>(codes, column, use);
    } else {
      read_turn<true>(codes, column, use);
    }
  }

  template <bool HasSubnormals, class Codes, class Use>
  HWY_INLINE static void read_turn(const Codes& codes, int column, const Use& use) {
    // High bytes by sign and exponent; then the high and low bytes of subnormals, by mantissa.
    alignas(16) static constexpr uint8_t kTables[3][16] = {
        {0x38, 0x39, 0x3a, 0x3b, 0x3c, 0x3d, 0x3e, 0x3f, 0xb8, 0xb9, 0xba, 0xbb, 0xbc, 0xbd, 0xbe,
         0xbf},
        {0, 0x37, 0x37, 0x37, 0x38, 0x38, 0x38, 0x38},
        {0, 0, 0x80, 0xc0, 0, 0x20, 0x40, 0x60}};
    const auto only = [](Bytes bytes, uint8_t bits)
                          TARE_SIMD_LAMBDA { return hn::And(bytes, hn::Set(kBytes, bits)); };
    const auto look_up = [&](int table, Bytes nibbles) TARE_SIMD_LAMBDA {
      return hn::TableLookupBytes(hn::LoadDup128(kBytes, kTables[table]), only(nibbles, 15));
    };
#pragma GCC unroll 4
    for (int plane = 0; plane < kPlanes; ++plane) {
#pragma GCC unroll 4
      for (int index = 0; index < kParts / 2; ++index) {
        const Bytes swapped = codes(plane, index);
        Bytes high = look_up(0, swapped);
        Bytes low = only(swapped, 0xf0);
        if constexpr (HasSubnormals) {
          const auto is_subnormal = hn::Eq(only(swapped, kExponentBits), hn::Zero(kBytes));
          const Bytes mantissa =
              hn::BitCast(kBytes, hn::ShiftRight<4>(hn::BitCast(kHalves, swapped)));
          high = hn::IfThenElse(is_subnormal, hn::Or(only(high, 0x80), look_up(1, mantissa)), high);
          low = hn::IfThenElse(is_subnormal, look_up(2, mantissa), low);
        }
        use_slots(hn::InterleaveLower(kBytes, low, high), column + 2 * plane, index, use);
        use_slots(hn::InterleaveUpper(kBytes, low, high), column + 2 * plane + 1, index, use);
      }
    }
  }

  template <class Use>
  HWY_INLINE void read_integers(int first, const Use& use) const {
    constexpr int kInWord = 32 / Code::kBits;
#pragma GCC unroll 1
    for (int column = 0; column < kGroupColumns; ++column) {
      const int shift = column % kInWord / 2 * Code::kBits + column % 2 * 16;
      for (int part = 0; part < kParts; ++part) {
        const Ints words = hn::BitCast(kInts, word(column / kInWord, part));
        const Ints codes =
            hn::And(hn::ShiftRightSame(words, shift), hn::Set(kInts, (1 << Code::kBits) - 1));
        use(first + column, part, hn::ConvertTo(kFloats, codes));
      }
    }
  }
};

/// For each part of a panel: a weight is scale * (what ScaledCodes gives - zero).
struct GroupScales {
  Floats scales[kParts];
  Floats zeros[kParts];
};

template <class Code>
class ScaledReader {
 public:
  ScaledReader(const ScaledPlanes& matrix, int panel)
      : matrix_(&matrix),
        codes_{matrix.codes(panel), matrix.plane_bytes()},
        record_(matrix.record(panel, 0)),
        columns_left_(matrix.scaling().group_columns) {}

  /// Calls use(first column, width, codes, scales) for each group's share of the next columns.
  template <class Use>
  HWY_INLINE void read_groups(int columns, const Use& use) {
    for (int first = 0; first < columns;) {
      GroupScales group;
      widen_record(group.scales, group.zeros);
      const int width = std::min(columns_left_, columns - first);
      use(first, width, codes_, group);
      codes_.skip(width);
      first += width;
      columns_left_ -= width;
      if (columns_left_ > 0) return;
      columns_left_ = matrix_->scaling().group_columns;
      record_ += matrix_->record_bytes();
    }
  }

  /// The weights as floats, as every reader gives them.
  template <class Use>
  HWY_INLINE void read(int columns, const Use& use) {
    read_groups(columns, [&](int first, int width, ScaledCodes<Code> codes,
                             const GroupScales& group) TARE_SIMD_LAMBDA {
      codes.read(width, [&](int column, int part, Floats values) TARE_SIMD_LAMBDA {
        use(first + column, part, hn::Mul(hn::Sub(values, group.zeros[part]), group.scales[part]));
      });
    });
  }

 private:
  HWY_INLINE void widen_record(Floats* scales, Floats* zeros) const {
    const Encoding::Scaling& scaling = matrix_->scaling();
    const hn::Rebind<uint8_t, hn::ScalableTag<float>> narrow_lanes;
    const auto* halves = reinterpret_cast<const uint16_t*>(record_);
    const auto* points =
        reinterpret_cast<const uint8_t*>(record_) + kPanelRows * bytes_of(scaling.scale_type);
    prefetch(record_, kPrefetchBytes, matrix_->record_bytes());
    const auto fill = [](Floats* to, const auto& make) TARE_SIMD_LAMBDA {
#pragma GCC unroll 8
      for (int part = 0; part < kParts; ++part) to[part] = make(part * kLanes);
    };
    if (scaling.scale_type == DType::kF16) {
      fill(scales, [&](int row) TARE_SIMD_LAMBDA {
        return widen_f16(hn::LoadU(kHalvesOfPart, halves + row));
      });
    } else if (scaling.scale_type == DType::kBF16) {
      fill(scales, [&](int row) TARE_SIMD_LAMBDA {
        const auto words = hn::PromoteTo(kWords, hn::LoadU(kHalvesOfPart, halves + row));
        return hn::BitCast(kFloats, hn::ShiftLeft<16>(words));
      });
    } else {
      fill(scales, [&](int row) TARE_SIMD_LAMBDA {
        return load(reinterpret_cast<const float*>(record_) + row);
      });
    }
    if constexpr (Code::kIsFloat) {
      fill(zeros, [](int) TARE_SIMD_LAMBDA { return splat(0); });
      fill(scales,
           [&](int row) TARE_SIMD_LAMBDA { return hn::Mul(scales[row / kLanes], splat(256)); });
    } else if (scaling.has_zeros) {
      fill(zeros, [&](int row) TARE_SIMD_LAMBDA {
        return hn::ConvertTo(kFloats, hn::PromoteTo(kInts, hn::LoadU(narrow_lanes, points + row)));
      });
    } else {
      fill(zeros, [](int) TARE_SIMD_LAMBDA { return splat(Code::kMiddle); });
    }
  }

  const ScaledPlanes* matrix_;
  ScaledCodes<Code> codes_;
  const std::byte* record_;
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
