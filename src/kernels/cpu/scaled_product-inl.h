// The product of a panel of scaled integers and some rows. Each block of x is rounded to 16 bits,
// the codes are multiplied as they are, and only a block's sum meets the zero point and the scale.
#if defined(TARE_KERNELS_CPU_SCALED_PRODUCT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TARE_KERNELS_CPU_SCALED_PRODUCT_INL_H
#undef TARE_KERNELS_CPU_SCALED_PRODUCT_INL_H
#else
#define TARE_KERNELS_CPU_SCALED_PRODUCT_INL_H
#endif

#include <array>
#include <cstring>

#include "formats/scaled/reader-inl.h"
#include "kernels/cpu/integer_product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tare::HWY_NAMESPACE {

/// Thirty-two elements of x, as `scale` times integers from -32767 to 32767.
struct ShortBlock {
  int16_t shorts[kGroupColumns];
  float scale;
  float sum;  ///< Of the integers, exactly.

  /// Elements 2 * index and the next, in every pair of lanes.
  [[nodiscard]] HWY_INLINE Shorts pair(int index) const {
    float two = 0;  // Floats, unlike integers, are broadcast straight from memory.
    std::memcpy(&two, shorts + 2 * index, sizeof two);
    return hn::BitCast(kShorts, splat(two));
  }
};

HWY_INLINE ShortBlock round_to_shorts(const float* x) {
  ShortBlock block{};
  const Rounding rounding = round_to_integers(x, block.shorts);
  block.scale = rounding.scale;
  block.sum = static_cast<float>(rounding.sum);
  return block;
}

/// As Product, for an x of [block][row].
struct ShortProduct {
  const ShortBlock* x;
  int64_t block_stride;
  float* sums;  ///< [count][kPanelRows]
  int count;
};

/// For each of `Rows` rows of x, each lane's sum over the block of its codes times x. It is exact.
template <int Bits, int Rows>
HWY_INLINE void dot_block(const ScaledBlock& block, int part, const ShortBlock* x, Ints* dots) {
  constexpr int kPairs = 16 / Bits;
  // With one row, it is quicker to leave the inner nibbles where they are and shift their sums.
  constexpr bool kShiftsSums = Bits == 4 && Rows == 1;
  Ints raised[2] = {hn::Zero(kInts), hn::Zero(kInts)};
#pragma GCC unroll 4
  for (int row = 0; row < Rows; ++row) dots[row] = hn::Zero(kInts);
#pragma GCC unroll 8
  for (int index = 0; index < Bits; ++index) {
    const auto word = block.word(index, part);
#pragma GCC unroll 4
    for (int pair = 0; pair < kPairs; ++pair) {
      const bool is_raised = kShiftsSums && (pair == 1 || pair == 2);
      const int shift = is_raised ? 0 : pair * Bits;
      const auto mask = static_cast<uint16_t>(((1 << Bits) - 1) << (pair * Bits - shift));
      auto codes = shift == 0 ? word : hn::ShiftRightSame(word, shift);
      if (pair + 1 < kPairs) codes = hn::And(codes, hn::Set(kHalves, mask));
#pragma GCC unroll 4
      for (int row = 0; row < Rows; ++row) {
        Ints& total = is_raised ? raised[pair - 1] : dots[row];
        total =
            add_short_pairs(total, hn::BitCast(kShorts, codes), x[row].pair(index * kPairs + pair));
      }
    }
  }
  if constexpr (kShiftsSums) {
    dots[0] = hn::Add(dots[0], hn::Add(hn::ShiftRight<4>(raised[0]), hn::ShiftRight<8>(raised[1])));
  }
}

template <int Bits, int Rows>
HWY_INLINE void add_block(const ScaledBlock& block, int part, const ShortBlock* x, float* sums) {
  Ints dots[Rows];
  dot_block<Bits, Rows>(block, part, x, dots);
#pragma GCC unroll 4
  for (int row = 0; row < Rows; ++row) {
    float* to = sums + row * kPanelRows + part * kLanes;
    const Floats centred =
        hn::NegMulAdd(block.zeros[part], splat(x[row].sum), hn::ConvertTo(kFloats, dots[row]));
    store(hn::MulAdd(centred, hn::Mul(block.scales[part], splat(x[row].scale)), load(to)), to);
  }
}

/// A row's floats are added block after block, whatever the number of rows.
template <class Code>
HWY_NOINLINE void add_product(ScaledReader<Code> reader, int columns, ShortProduct product) {
  constexpr int kTogether = 4;
  reader.read_blocks(columns / kGroupColumns, [product](int number,
                                                        const ScaledBlock& block) TARE_SIMD_LAMBDA {
    const ShortBlock* x = product.x + number * product.block_stride;
    float* sums = product.sums;
    int left = product.count;
    for (; left >= kTogether; left -= kTogether, x += kTogether, sums += kTogether * kPanelRows) {
#pragma GCC unroll 1
      for (int part = 0; part < kParts; ++part) {
        add_block<Code::kBits, kTogether>(block, part, x, sums);
      }
    }
    for (; left > 0; --left, ++x, sums += kPanelRows) {
#pragma GCC unroll 1
      for (int part = 0; part < kParts; ++part) add_block<Code::kBits, 1>(block, part, x, sums);
    }
  });
}

/// The Operand of scaled integers. It takes the columns in the order of their codes.
struct ShortOperand {
  static constexpr std::array<std::string_view, 0> kVariants = {};

  static int64_t scratch_floats(const Rows& x) {
    return int64_t{sizeof(ShortBlock)} / 4 * ceil_div(x.width, kGroupColumns) * x.count;
  }

  void convert(const ScaledPlanes& format, int row) const {
    const std::span order(format.scaling().order);
    for (int first = 0; first < x.width; first += kGroupColumns) {
      const float* from = x.row(row) + first;
      float picked[kGroupColumns] = {};
      if (!order.empty()) {
        for (int i = 0; i < std::min(kGroupColumns, x.width - first); ++i) {
          picked[i] = x.row(row)[order[first + i]];
        }
        from = picked;
      }
      blocks()[int64_t{first} / kGroupColumns * x.count + row] = round_to_shorts(from);
    }
  }

  template <class Reader>
  void multiply(const Reader& panel, int columns, int first, int count, float* sums,
                int /*variant*/) const {
    add_product(panel, columns, ShortProduct{blocks() + first, x.count, sums, count});
  }

  [[nodiscard]] ShortBlock* blocks() const { return reinterpret_cast<ShortBlock*>(memory); }

  Rows x;
  float* memory;
};

}  // namespace tare::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
