// The product of a scaled panel and some rows. Codes are multiplied as they are, and only their
// sums meet zero points and scales. For integer codes, each block of x is rounded to 16 bits.
#if defined(TARE_KERNELS_MATMUL_CPU_SCALED_PRODUCT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TARE_KERNELS_MATMUL_CPU_SCALED_PRODUCT_INL_H
#undef TARE_KERNELS_MATMUL_CPU_SCALED_PRODUCT_INL_H
#else
#define TARE_KERNELS_MATMUL_CPU_SCALED_PRODUCT_INL_H
#endif

#include <array>
#include <cstring>

#include "kernels/matmul/cpu/integer_product-inl.h"
#include "kernels/matmul/cpu/product-inl.h"
#include "layouts/scaled/cpu-inl.h"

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

/// Keeps GCC from putting off the additions to `sums`, for which it would spill every product.
HWY_INLINE void settle([[maybe_unused]] Ints& sums) {
#if HWY_ARCH_X86
  asm("" : "+v"(sums.raw));
#endif
}

/// Adds one block's product with `Rows` rows of x into two parts of their sums, from `part` on. Up
/// to the zero points it is exact.
template <int Rows, class Code>
HWY_INLINE void add_block(const ScaledCodes<Code>& block, const GroupScales& group, int part,
                          const ShortBlock* x, float* sums) {
  constexpr int kBits = Code::kBits;
  constexpr int kPairs = 16 / kBits;
  // With one row, it is quicker to leave the inner nibbles where they are and shift their sums.
  constexpr bool kShiftsSums = kBits == 4 && Rows == 1;
  constexpr int kDots = kShiftsSums ? 3 : Rows;
  Ints dots[2][kDots];
#pragma GCC unroll 8
  for (int i = 0; i < kDots; ++i) dots[0][i] = dots[1][i] = hn::Zero(kInts);
#pragma GCC unroll 8
  for (int index = 0; index < kBits; ++index) {
    const std::array words = {block.word(index, part), block.word(index, part + 1)};
#pragma GCC unroll 4
    for (int pair = 0; pair < kPairs; ++pair) {
      const int raised = kShiftsSums ? pair % 3 : 0;
      const auto mask = hn::Set(kHalves, ((1 << kBits) - 1) << raised * kBits);
#pragma GCC unroll 2
      for (int side = 0; side < 2; ++side) {
        auto codes = words[side];
        if (pair > raised) codes = hn::ShiftRightSame(codes, pair * kBits);
        if (pair + 1 < kPairs) codes = hn::And(codes, mask);
#pragma GCC unroll 8
        for (int row = 0; row < Rows; ++row) {
          Ints& dot = dots[side][row + raised];
          dot =
              add_short_pairs(dot, hn::BitCast(kShorts, codes), x[row].pair(index * kPairs + pair));
          settle(dot);
        }
      }
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < 2 * Rows; ++i) {
    const int row = i / 2;
    const int side = i % 2;
    Ints dot = dots[side][row];
    if constexpr (kShiftsSums) {
      dot =
          hn::Add(dot, hn::Add(hn::ShiftRight<4>(dots[side][1]), hn::ShiftRight<8>(dots[side][2])));
    }
    const Floats centred =
        hn::NegMulAdd(group.zeros[part + side], splat(x[row].sum), hn::ConvertTo(kFloats, dot));
    const Floats scale = hn::Mul(group.scales[part + side], splat(x[row].scale));
    float* to = sums + row * kPanelRows + (part + side) * kLanes;
    store(hn::MulAdd(centred, scale, load(to)), to);
  }
}

/// Adds a panel's product with the first min(count, Rows) rows.
template <int Rows, class Code>
HWY_NOINLINE void add_blocks(ScaledReader<Code> reader, int columns, ShortProduct product) {
  if constexpr (Rows > 1) {
    if (product.count < Rows) return add_blocks<Rows - 1>(reader, columns, product);
  }
  reader.read_groups(columns, [&](int, int width, ScaledCodes<Code> codes,
                                  const GroupScales& group) TARE_SIMD_LAMBDA {
    codes.visit_blocks(width / kGroupColumns, [&](int) TARE_SIMD_LAMBDA {
#pragma GCC unroll 1
      for (int part = 0; part < kParts; part += 2) {
        add_block<Rows>(codes, group, part, product.x, product.sums);
      }
      product.x += product.block_stride;
    });
  });
}

/// A row's floats are added block after block, whatever the number of rows.
template <class Code>
void add_product(const ScaledReader<Code>& reader, int columns, ShortProduct product) {
  constexpr int kTogether = kRegisters / 4;
  for (; product.count > 0; product.count -= kTogether) {
    add_blocks<kTogether>(reader, columns, product);
    product.x += kTogether;
    product.sums += kTogether * kPanelRows;
  }
}

// A sum waits for its last multiply-add, so a lone row needs four at once to keep up with memory.
// Where a column has only two parts, that row takes two runs of columns side by side.
constexpr int kRunsAtOnce = kParts < 4 ? 2 : 1;
/// The most columns that are summed before they meet their scale.
constexpr int kRunColumns = kBlockColumns / kRunsAtOnce;

/// As add_in_registers, but each of `Runs` runs is summed from zero, scaled, and only then added.
template <int Rows, bool Keeps = false, int Runs = 1, class Reader>
HWY_NOINLINE void add_runs(Reader reader, int columns, const Floats* scales, const Product& product,
                           float* kept = nullptr) {
  if constexpr (Rows > 1 && !Keeps) {
    if (product.count < Rows) return add_runs<Rows - 1>(reader, columns, scales, product);
  }
  const Product to = product;
  constexpr int kSums = Runs * Rows * kParts;
  Floats sums[kSums];
#pragma GCC unroll 32
  for (Floats& sum : sums) sum = splat(0);
  const auto add = [&](int64_t column, int part, Floats weights, int run = 0) TARE_SIMD_LAMBDA {
    if constexpr (Keeps) store(weights, &kept[column * kPanelRows + int64_t{part} * kLanes]);
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) {
      Floats& sum = sums[(run * Rows + row) * kParts + part];
      sum = hn::MulAdd(weights, splat(to.x[row * to.x_stride + run * columns + column]), sum);
    }
  };
  if constexpr (Runs == 1) {
    reader.read(columns, add);
  } else {
    reader.template read_runs<Runs>(columns, add);
  }
#pragma GCC unroll 32
  for (int64_t i = 0; i < kSums; ++i) {
    float* total = to.sums + i / kParts % Rows * to.sums_stride + i % kParts * kLanes;
    store(hn::MulAdd(sums[i], scales[i % kParts], load(total)), total);
  }
}

/// Adds a run's product with any number of rows.
HWY_INLINE void add_run(const ScaledCodes<Fp8Code>& codes, int columns, const Floats* scales,
                        const Product& product, const Blocking& blocking) {
  if (blocking.decodes_again || product.count <= kDecodingRows) {
    for (int row = 0; row < product.count; row += kDecodingRows) {
      add_runs<kDecodingRows>(codes, columns, scales, product.from(row, 0));
    }
    return;
  }
  HWY_ALIGN float widened[kRunColumns * kPanelRows];
  add_runs<kDecodingRows, true>(codes, columns, scales, product, widened);
  for (int row = kDecodingRows; row < product.count; row += kWidenedRows) {
    add_runs<kWidenedRows>(DenseReader<float, 1, true>{widened}, columns, scales,
                           product.from(row, 0));
  }
}

/// FP8 takes the product of floats, a run at a time.
inline void add_product(ScaledReader<Fp8Code> reader, int columns, const Product& product,
                        const Blocking& blocking) {
  reader.read_groups(columns, [&](int first, int width, ScaledCodes<Fp8Code> codes,
                                  const GroupScales& group) TARE_SIMD_LAMBDA {
    for (int done = 0, count = 0; done < width; done += count, codes.skip(count)) {
      const Product rest = product.from(0, first + done);
      if (product.count == 1 && width - done >= kBlockColumns) {
        count = kBlockColumns;
        add_runs<1, false, kRunsAtOnce>(codes, kRunColumns, group.scales, rest);
      } else {
        count = std::min(kRunColumns, width - done);
        add_run(codes, count, group.scales, rest, blocking);
      }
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
