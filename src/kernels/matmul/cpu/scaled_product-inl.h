// The product of a scaled panel and some rows. Codes are multiplied as they are, and only their
// sums meet zero points and scales. For integer codes, each run of x is rounded to 16 bits.
#if defined(TARE_KERNELS_MATMUL_CPU_SCALED_PRODUCT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TARE_KERNELS_MATMUL_CPU_SCALED_PRODUCT_INL_H
#undef TARE_KERNELS_MATMUL_CPU_SCALED_PRODUCT_INL_H
#else
#define TARE_KERNELS_MATMUL_CPU_SCALED_PRODUCT_INL_H
#endif

#include <array>
#include <cstring>
#include <numeric>

#include "core/shorts-inl.h"
#include "core/view.h"
#include "kernels/matmul/cpu/product-inl.h"
#include "layouts/scaled/cpu-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tare::HWY_NAMESPACE {

/// Thirty-two elements of x, as `scale` times integers from -32767 to 32767.
struct ShortBlock {
  int16_t shorts[kGroupColumns];
  float scale;  ///< The same for a whole run.
  float sum;    ///< Of the run's integers, exactly.
};

/// As Product, for an x of [block][row].
struct ShortProduct {
  const ShortBlock* x;
  int64_t block_stride;
  float* sums;  ///< [count][kPanelRows]
  int count;
};

/// Adds one block's product with `Rows` rows of x into two parts of their dots, from `part` on.
template <int Rows, class Code>
HWY_INLINE void add_block(const ScaledCodes<Code>& block, int part, const ShortBlock* x,
                          Ints (&dots)[2][Rows]) {
  constexpr int kBits = Code::kBits;
  constexpr int kPairs = 16 / kBits;
  // With one row, it is quicker to leave the inner nibbles where they are and shift their sums.
  constexpr bool kShiftsSums = kBits == 4 && Rows == 1;
  Ints raised_dots[2][2];
#pragma GCC unroll 8
  for (int index = 0; index < kBits; ++index) {
    block.fetch_ahead(index, part);
#pragma GCC unroll 4
    for (int pair = 0; pair < kPairs; ++pair) {
      const int raised = kShiftsSums ? pair % 3 : 0;
      const auto codes_of = [&](int side) TARE_SIMD_LAMBDA {
        auto codes = block.word(index, part + side);
        if (pair > raised) codes = hn::ShiftRightSame(codes, pair * kBits);
        const auto mask = hn::Set(kHalves, ((1 << kBits) - 1) << raised * kBits);
        return hn::BitCast(kShorts, pair + 1 < kPairs ? hn::And(codes, mask) : codes);
      };
      const Shorts codes[] = {codes_of(0), codes_of(1)};
#pragma GCC unroll 16
      for (int i = 0; i < 2 * Rows; ++i) {
        Ints& dot = raised > 0 ? raised_dots[i % 2][raised - 1] : dots[i % 2][i / 2];
        dot = add_short_pairs(raised > 0 && index == 0 ? hn::Zero(kInts) : dot, codes[i % 2],
                              splat_pair(x[i / 2].shorts + 2 * (index * kPairs + pair)));
        settle(dot);
      }
    }
  }
#pragma GCC unroll 2
  for (int side = 0; kShiftsSums && side < 2; ++side) {
    dots[side][0] = hn::Add(dots[side][0], hn::Add(hn::ShiftRight<4>(raised_dots[side][0]),
                                                   hn::ShiftRight<8>(raised_dots[side][1])));
  }
}

/// Adds a run's product with `Rows` rows into two parts of their sums. Up to the zero points it is
/// exact.
template <int Rows, class Code>
HWY_INLINE void add_run(ScaledCodes<Code> codes, int columns, const GroupScales<Code>& group,
                        int part, const ShortProduct& product) {
  Ints dots[2][Rows];
#pragma GCC unroll 16
  for (int i = 0; i < 2 * Rows; ++i) dots[i % 2][i / 2] = hn::Zero(kInts);
  const ShortBlock* x = product.x;
#pragma GCC unroll 1
  for (; columns > 0; columns -= kGroupColumns, codes.skip(kGroupColumns)) {
    add_block(codes, part, x, dots);
    x += product.block_stride;
  }
  x = product.x;
#pragma GCC unroll 2
  for (int side = 0; side < 2; ++side) {
    const Floats zero = group.zero(part + side);
    const Floats scale = group.scale(part + side);
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) {
      const Floats centred =
          hn::NegMulAdd(zero, splat(x[row].sum), hn::ConvertTo(kFloats, dots[side][row]));
      float* to = product.sums + row * kPanelRows + (part + side) * kLanes;
      store(hn::MulAdd(centred, hn::Mul(scale, splat(x[row].scale)), load(to)), to);
    }
  }
}

/// Adds a panel's product with the first min(count, Rows) rows.
template <int Rows, class Code>
HWY_NOINLINE void add_integer_runs(ScaledReader<Code> reader, int columns, ShortProduct product) {
  if constexpr (Rows > 1) {
    if (product.count < Rows) return add_integer_runs<Rows - 1>(reader, columns, product);
  }
  reader.read_runs(columns, [&](int, int width, ScaledCodes<Code> codes,
                                const GroupScales<Code>& group) TARE_SIMD_LAMBDA {
#pragma GCC unroll 1
    for (int part = 0; part < kParts; part += 2) add_run<Rows>(codes, width, group, part, product);
    product.x += width / kGroupColumns * product.block_stride;
  });
}

/// A row's floats are added run after run, whatever the number of rows.
template <class Code>
void add_product(const ScaledReader<Code>& reader, int columns, ShortProduct product) {
  constexpr int kTogether = kRegisters == 16 ? 5 : 8;
  for (; product.count > 0; product.count -= kTogether) {
    add_integer_runs<kTogether>(reader, columns, product);
    product.x += kTogether;
    product.sums += kTogether * kPanelRows;
  }
}

// A sum waits for its last multiply-add, so a lone row needs four at once to keep up with memory.
// Where a column has only two parts, a run of FP8 is two pieces, which that row takes side by side.
constexpr int kRunPieces = kParts < 4 ? 2 : 1;
constexpr int kPieceColumns = kMostRunColumns / kRunPieces;
/// More rows share floats, since widening F16 competes with multiply-adds on Intel's cores.
constexpr int kMostHalvesRows = 32;

/// Adds to the first min(count, Rows) rows. read(add) calls add(column, part, weights, piece) for
/// so many `Pieces` of so many columns. Each is summed from zero, scaled, and only then added.
template <int Rows, int Pieces = 1, class Read>
HWY_NOINLINE void add_pieces(Read read, int columns, const Floats* scales, const Product& product) {
  if constexpr (Rows > 1) {
    if (product.count < Rows) return add_pieces<Rows - 1>(read, columns, scales, product);
  }
  const Product to = product;
  constexpr int kSums = Pieces * Rows * kParts;
  Floats sums[kSums];
#pragma GCC unroll 32
  for (Floats& sum : sums) sum = splat(0);
  read([&](int64_t column, int part, Floats weights, int piece = 0) TARE_SIMD_LAMBDA {
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) {
      Floats& sum = sums[(piece * Rows + row) * kParts + part];
      sum = hn::MulAdd(weights, splat(to.x[row * to.x_stride + piece * columns + column]), sum);
    }
  });
#pragma GCC unroll 32
  for (int64_t i = 0; i < kSums; ++i) {
    float* total = to.sums + i / kParts % Rows * to.sums_stride + i % kParts * kLanes;
    store(hn::MulAdd(sums[i], scales[i % kParts], load(total)), total);
  }
}

/// Adds a piece's product with any number of rows. The first few decode it, and the others take the
/// F16 that this leaves, or floats if they are many.
HWY_INLINE void add_piece(ScaledCodes<Fp8Code> codes, int columns, const Floats* scales,
                          const Product& product, const Blocking& blocking) {
  HWY_ALIGN Float16 halves[kPieceColumns][kPanelRows];
  add_pieces<kDecodingRows>([codes, columns, &halves](const auto& add)
                                TARE_SIMD_LAMBDA { codes.read_floats<1>(columns, halves, add); },
                            columns, scales, product);
  const auto add_others = [&]<class T>(const T* panel) TARE_SIMD_LAMBDA {
    const auto read = [=](const auto& add)
                          TARE_SIMD_LAMBDA { DenseReader<T, 1, true>{panel}.read(columns, add); };
    for (int row = kDecodingRows; row < product.count; row += kWidenedRows) {
      add_pieces<kWidenedRows>(read, columns, scales, product.from(row, 0));
    }
  };
  if (blocking.decodes_again || product.count <= kMostHalvesRows) return add_others(halves[0]);
  HWY_ALIGN float widened[kPieceColumns][kPanelRows];
  DenseReader<Float16, 1, true>{halves[0]}.read(
      columns, [&](int column, int64_t part, Floats weights)
                   TARE_SIMD_LAMBDA { store(weights, &widened[column][part * kLanes]); });
  add_others(widened[0]);
}

/// FP8 takes the product of floats.
inline void add_product(ScaledReader<Fp8Code> reader, int columns, const Product& product,
                        const Blocking& blocking) {
  reader.read_runs(columns, [&](int first, int width, ScaledCodes<Fp8Code> codes,
                                const GroupScales<Fp8Code>& group) TARE_SIMD_LAMBDA {
    Floats scales[kParts];
    for (int part = 0; part < kParts; ++part) scales[part] = group.scale(part);
    if (product.count == 1 && width == kMostRunColumns) {
      const auto read = [codes](const auto& add) TARE_SIMD_LAMBDA {
        HWY_ALIGN Float16 halves[kMostRunColumns][kPanelRows];
        codes.read_floats<kRunPieces>(kPieceColumns, halves, add);
      };
      return add_pieces<1, kRunPieces>(read, kPieceColumns, scales, product.from(0, first));
    }
    for (int done = 0; done < width; done += kPieceColumns, codes.skip(kPieceColumns)) {
      add_piece(codes, std::min(kPieceColumns, width - done), scales, product.from(0, first + done),
                blocking);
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
    const int run = run_columns(format);
    ShortBlock* block = blocks() + row;
    for (int first = 0; first < x.width; first += run) {
      const int count = std::min(run, x.width - first);
      const int padded = round_up(count, kGroupColumns);
      const float* from = x.row(row) + first;
      float picked[kMostRunColumns];
      if (!order.empty()) {
        for (int i = 0; i < padded; ++i) picked[i] = i < count ? x.row(row)[order[first + i]] : 0;
        from = picked;
      }
      int16_t shorts[kMostRunColumns];
      const float scale = round_to_shorts(from, padded, shorts);
      const auto sum = static_cast<float>(std::accumulate(shorts, shorts + padded, 0));
      for (int i = 0; i < padded; i += kGroupColumns, block += x.count) {
        std::memcpy(block->shorts, shorts + i, sizeof block->shorts);
        block->scale = scale;
        block->sum = sum;
      }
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
