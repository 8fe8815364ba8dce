// Attention's two products with an encoded page. Scales fold into the other operand, whose scaled
// rows go to `scaled`, and the levels then take the matmul's inner loop, or one for integers.
#if defined(TARE_KERNELS_ATTENTION_CPU_CODED_PRODUCT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TARE_KERNELS_ATTENTION_CPU_CODED_PRODUCT_INL_H
#undef TARE_KERNELS_ATTENTION_CPU_CODED_PRODUCT_INL_H
#else
#define TARE_KERNELS_ATTENTION_CPU_CODED_PRODUCT_INL_H
#endif

#include "core/shorts-inl.h"
#include "kernels/attention/cpu/level_reader-inl.h"
#include "kernels/attention/cpu/pq_product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tare::HWY_NAMESPACE {

HWY_INLINE void add_levels(kv::Fp8 /*code*/, const CodedHead& head, Product product) {
  for (int first = 0; first < head.rows(); first += kPanelRows, product.sums += kPanelRows) {
    add_product(Fp8Reader{head.word<kv::Fp8>(first, 0), head.ahead}, head.columns(), product);
  }
}

/// Adds the first min(count, Rows) rows. A word's pairs of Int4 become pairs of 16-bit integers in
/// two shifts, and one instruction multiplies two columns. That halves the work of floats.
template <int Rows>
HWY_NOINLINE void add_integers(const CodedHead& head, const Product& product) {
  if constexpr (Rows > 1) {
    if (product.count < Rows) return add_integers<Rows - 1>(head, product);
  }
  const int columns = head.columns();
  const int rows = head.rows();
  HWY_ALIGN int16_t x[Rows][kMaxHeadSize];
  float units[Rows];
  for (int row = 0; row < Rows; ++row) {
    units[row] = round_to_shorts(product.x + row * product.x_stride, columns, x[row]);
  }
  for (int first = 0; first < rows; first += 2 * kLanes) {
    const uint32_t* words = head.word<kv::Int4>(first, 0);
    Ints sums[2 * Rows];
#pragma GCC unroll 8
    for (Ints& sum : sums) sum = hn::Zero(kInts);
    for (int column = 0; column < columns; column += 8, words += kPanelRows) {
      prefetch(words, head.ahead, 2 * kVectorBytes);
#pragma GCC unroll 4
      for (int pair = 0; pair < 4; ++pair) {
        const auto levels_of = [&](int64_t side) TARE_SIMD_LAMBDA {
          const Shorts nibbles = hn::BitCast(kShorts, hn::LoadU(kWords, words + side * kLanes));
          return hn::ShiftRight<12>(pair == 3 ? nibbles
                                              : hn::ShiftLeftSame(nibbles, 12 - 4 * pair));
        };
        const Shorts levels[] = {levels_of(0), levels_of(1)};
#pragma GCC unroll 8
        for (int i = 0; i < 2 * Rows; ++i) {
          sums[i] =
              add_short_pairs(sums[i], levels[i % 2], splat_pair(&x[i / 2][column + 2 * pair]));
          settle(sums[i]);
        }
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < 2 * Rows; ++i) {
      float* to = product.sums + i / 2 * product.sums_stride + (first + i % 2 * kLanes);
      store(hn::MulAdd(hn::ConvertTo(kFloats, sums[i]), splat(units[i / 2]), load(to)), to);
    }
  }
}

HWY_INLINE void add_levels(kv::Int4 /*code*/, const CodedHead& head, const Product& product) {
  constexpr int kRows = 4;
  for (int row = 0; row < product.count; row += kRows) {
    add_integers<kRows>(head, product.from(row, 0));
  }
}

/// The product, with `x` in the place of its own rows.
HWY_INLINE void add_levels(const CodedHead& head, const float* x, const Product& product) {
  head.with_code([&](auto code) HWY_ATTR {
    add_levels(code, head, {x, head.columns(), product.sums, product.sums_stride, product.count});
  });
}

/// The product's rows are padded queries. Its sums are written, not added to.
inline void add_coded_scores(const CodedHead& keys, const Product& product, float* scaled) {
  const int size = keys.size;
  HWY_ALIGN float zeros[kMaxHeadSize];
  HWY_ALIGN float scales[kMaxHeadSize];
  for (int i = 0; i < size; i += kLanes) {
    store(load_widened(keys.key_zeros() + i), zeros + i);
    store(load_key_scales(keys.key_scales() + i), scales + i);
  }
  for (int64_t row = 0; row < product.count; ++row) {
    const float* query = product.x + row * product.x_stride;
    Floats offsets = splat(0);
#pragma GCC unroll 2
    for (int i = 0; i < size; i += kLanes) {
      const Floats elements = load(query + i);
      offsets = hn::MulAdd(elements, load(zeros + i), offsets);
      store(hn::Mul(elements, load(scales + i)), scaled + row * size + i);
    }
    const Floats offset = splat(sum_of(offsets));
    float* sums = product.sums + row * product.sums_stride;
    for (int i = 0; i < kPanelRows; i += kLanes) store(offset, sums + i);
  }
  add_levels(keys, scaled, product);
}

/// The product's rows are the weights of the page's tokens.
inline void add_coded_values(const CodedHead& values, const Product& product, float* scaled) {
  for (int i = 0; i < kPanelRows; i += kLanes) {
    const Floats scales = load_widened(values.value_scales() + i);
    for (int64_t row = 0; row < product.count; ++row) {
      store(hn::Mul(load(product.x + row * product.x_stride + i), scales),
            scaled + row * kPanelRows + i);
    }
  }
  add_levels(values, scaled, product);
}

}  // namespace tare::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
