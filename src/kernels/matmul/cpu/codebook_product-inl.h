// The product of a codebook panel and some rows, in 16-bit integers. Only the sum over each run of
// columns meets a float.
#if defined(TARE_KERNELS_MATMUL_CPU_CODEBOOK_PRODUCT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TARE_KERNELS_MATMUL_CPU_CODEBOOK_PRODUCT_INL_H
#undef TARE_KERNELS_MATMUL_CPU_CODEBOOK_PRODUCT_INL_H
#else
#define TARE_KERNELS_MATMUL_CPU_CODEBOOK_PRODUCT_INL_H
#endif

#include <cmath>

#include "kernels/matmul/cpu/integer_product-inl.h"
#include "kernels/matmul/cpu/scaled_product-inl.h"
#include "layouts/codebook/cpu-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tare::HWY_NAMESPACE {

/// Sixteen elements of x, as `scale` times integers.
struct ShortRun {
  int16_t shorts[codebook::kRunWidth];
  float scale;
};

/// The integers are as large as they can be while their product with any levels fits 32 bits. The
/// largest has 15 bits beside its sign, or with NF4's levels at least 12.
HWY_INLINE ShortRun round_run(const float* x, int largest_level) {
  Floats largests = splat(0);
  Floats totals = splat(0);
  for (int i = 0; i < codebook::kRunWidth; i += kLanes) {
    largests = hn::Max(largests, hn::Abs(load(x + i)));
    totals = hn::Add(totals, hn::Abs(load(x + i)));
  }
  const float largest = max_of(largests);
  const float total = sum_of(totals);
  // Zero times the total is NaN unless every element is finite.
  if (!(largest > 1e-30F && std::isfinite(total))) return {{}, 0 * total};
  const float most_total = 0x1p31F / static_cast<float>(largest_level) - codebook::kRunWidth;
  const float top = std::min(32767.0F, std::floor(most_total * (largest / total)));
  ShortRun run{{}, largest / top};
  const hn::Rebind<int16_t, hn::ScalableTag<float>> narrow_lanes;
  for (int i = 0; i < codebook::kRunWidth; i += kLanes) {
    const Ints rounded = hn::NearestInt(hn::Mul(load(x + i), splat(top / largest)));
    hn::StoreU(hn::DemoteTo(narrow_lanes, rounded), narrow_lanes, run.shorts + i);
  }
  return run;
}

/// As Product, for an x of [run][row].
struct RunProduct {
  const ShortRun* x;
  int64_t run_stride;
  float* sums;  ///< [count][kPanelRows]
  int count;
};

/// Adds the product of a word's levels with eight elements of x.
HWY_INLINE Ints add_word(Ints dot, const CodebookReader::Levels& levels, const int16_t* x) {
#pragma GCC unroll 4
  for (int64_t i = 0; i < 4; ++i) {
    dot = add_short_pairs(dot, levels.pairs[i], hn::BitCast(kShorts, splat_word(x + 2 * i)));
  }
  return dot;
}

HWY_INLINE void add_scaled_dot(Ints dot, Floats scales, const ShortRun& x, float* sums) {
  store(hn::MulAdd(hn::ConvertTo(kFloats, dot), hn::Mul(scales, splat(x.scale)), load(sums)), sums);
}

/// With one row of x, all the parts share what is loaded of it.
template <bool HasRunScales>
HWY_INLINE void add_run_to_one(const CodebookReader& reader, int run, const RunProduct& product) {
  Ints dots[kParts];
#pragma GCC unroll 16
  for (int i = 0; i < 2 * kParts; ++i) {
    const int half = i / kParts;
    Ints& dot = dots[i % kParts];
    dot = add_word(half == 0 ? hn::Zero(kInts) : dot,
                   reader.levels<HasRunScales>(2 * run + half, i % kParts),
                   product.x->shorts + int64_t{8} * half);
    settle(dot);
  }
  const ShortRun x = *product.x;
#pragma GCC unroll 8
  for (int part = 0; part < kParts; ++part) {
    add_scaled_dot(dots[part], reader.scales<HasRunScales>(run, part), x,
                   product.sums + int64_t{part} * kLanes);
  }
}

/// With more, a part's levels stay in registers while they all pass.
template <bool HasRunScales>
HWY_INLINE void add_run_to_many(const CodebookReader& reader, int run, const RunProduct& product) {
#pragma GCC unroll 1
  for (int part = 0; part < kParts; ++part) {
    const auto first = reader.levels<HasRunScales>(2 * run, part);
    const auto last = reader.levels<HasRunScales>(2 * run + 1, part);
    const Floats scales = reader.scales<HasRunScales>(run, part);
    float* to = product.sums + int64_t{part} * kLanes;
#pragma GCC unroll 1
    for (const ShortRun* x = product.x; x < product.x + product.count; ++x, to += kPanelRows) {
      const Ints dot = add_word(add_word(hn::Zero(kInts), first, x->shorts), last, x->shorts + 8);
      add_scaled_dot(dot, scales, *x, to);
    }
  }
}

template <bool HasRunScales>
HWY_NOINLINE void add_codebook_blocks(const CodebookReader& start, int columns,
                                      RunProduct product) {
  CodebookReader reader = start;
  for (int left = 0; left < columns; left += codebook::kBlockWidth, reader.end_block()) {
#pragma GCC unroll 4
    for (int run = 0; run < codebook::kRuns; ++run, product.x += product.run_stride) {
      reader.prefetch_run(run);
      if (product.count == 1) {
        add_run_to_one<HasRunScales>(reader, run, product);
      } else {
        add_run_to_many<HasRunScales>(reader, run, product);
      }
    }
  }
  for (int64_t i = 0; i < int64_t{product.count} * kParts; ++i) {
    float* to = product.sums + i * kLanes;
    store(hn::Mul(load(to), reader.row_scales(static_cast<int>(i % kParts))), to);
  }
}

struct CodebookOperand {
  static constexpr std::array<std::string_view, 0> kVariants = {};

  static int64_t scratch_floats(const Rows& x) {
    return int64_t{sizeof(ShortRun)} / 4 * runs_in(x) * x.count;
  }

  void convert(const codebook::Panels& format, int row) const {
    for (int64_t run = 0; run < runs_in(x); ++run) {
      runs()[run * x.count + row] =
          round_run(x.row(row) + run * codebook::kRunWidth, format.largest_level());
    }
  }

  /// The sums must be zero, since the rows' scales come last.
  void multiply(const CodebookReader& panel, int columns, int first, int count, float* sums,
                int /*variant*/) const {
    const RunProduct product{runs() + first, x.count, sums, count};
    if (panel.type().has_run_scales) return add_codebook_blocks<true>(panel, columns, product);
    add_codebook_blocks<false>(panel, columns, product);
  }

  static int64_t runs_in(const Rows& x) {
    return round_up(x.width, codebook::kBlockWidth) / codebook::kRunWidth;
  }
  [[nodiscard]] ShortRun* runs() const { return reinterpret_cast<ShortRun*>(memory); }

  Rows x;
  float* memory;
};

}  // namespace tare::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
