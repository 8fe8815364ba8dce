// Attention's two products with an encoded page. Scales fold into the other operand, whose scaled
// rows go to `scaled`, and the levels then take the matmul's inner loop, or one for integers.
#if defined(TARE_KERNELS_ATTENTION_CPU_CODED_PRODUCT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TARE_KERNELS_ATTENTION_CPU_CODED_PRODUCT_INL_H
#undef TARE_KERNELS_ATTENTION_CPU_CODED_PRODUCT_INL_H
#else
#define TARE_KERNELS_ATTENTION_CPU_CODED_PRODUCT_INL_H
#endif

#include <cstring>

#include "kernels/attention/attention.h"
#include "kernels/attention/cpu/pq_reader-inl.h"
#include "kernels/matmul/cpu/product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tare::HWY_NAMESPACE {

/// An encoded head. While its words are read, those `ahead` bytes further on are fetched.
struct CodedHead : kv::Head {
  int64_t ahead;
  const PqTable* table;  ///< Of its book.
};

template <class Code>
HWY_INLINE void add_levels(Code code, const CodedHead& head, const Product& product) {
  for (int first = 0; first < head.rows(); first += kPanelRows) {
    Product panel = product;
    panel.sums += first;
    const uint32_t* words = head.word<Code>(first, 0);
    if constexpr (std::is_same_v<Code, kv::Pq>) {
      add_product(reader_of(*head.table, words, head.ahead), head.columns(), panel);
    } else {
      add_product(LevelReader<Code>{code, words, head.ahead}, head.columns(), panel);
    }
  }
}

/// Rounds a row to 16-bit multiples of the unit that it returns, which is NaN if any value is.
HWY_INLINE float round_to_shorts(const float* row, int count, int16_t* into) {
  Ints largest = hn::Zero(kInts);  // As integers, NaNs lie above all other sizes.
  for (int i = 0; i < count; i += kLanes) {
    largest = hn::Max(largest, hn::BitCast(kInts, hn::Abs(load(row + i))));
  }
  const Floats peak = hn::BitCast(kFloats, hn::MaxOfLanes(kInts, largest));
  const Floats inverse = hn::Div(splat(INT16_MAX), peak);
  const hn::Rebind<int16_t, hn::ScalableTag<int32_t>> shorts;
  for (int i = 0; i < count; i += kLanes) {
    const Ints rounded = hn::NearestInt(hn::Mul(load(row + i), inverse));
    hn::StoreU(hn::DemoteTo(shorts, rounded), shorts, into + i);
  }
  return hn::GetLane(peak) * (1.0F / INT16_MAX);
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
    Ints sums[Rows][2][2];  // Only some targets use the second of each.
#pragma GCC unroll 16
    for (int i = 0; i < 4 * Rows; ++i) sums[i / 4][i / 2 % 2][i % 2] = hn::Zero(kInts);
    for (int column = 0; column < columns; column += 8, words += kPanelRows) {
      if (first % kPanelRows == 0) prefetch(words, head.ahead, 4 * kPanelRows);
      Shorts nibbles[] = {hn::BitCast(kShorts, hn::LoadU(kWords, words)),
                          hn::BitCast(kShorts, hn::LoadU(kWords, words + kLanes))};
#pragma GCC unroll 1  // Otherwise GCC reorders the sums, and runs out of registers.
      for (int pair = column + 6; pair >= column; pair -= 2) {
        const Shorts levels[] = {hn::ShiftRight<12>(nibbles[0]), hn::ShiftRight<12>(nibbles[1])};
        for (Shorts& rest : nibbles) rest = hn::ShiftLeft<4>(rest);
#pragma GCC unroll 8
        for (int i = 0; i < 2 * Rows; ++i) {
          int32_t both;
          std::memcpy(&both, &x[i / 2][pair], sizeof both);
          Ints(&own)[2] = sums[i / 2][i % 2];
          own[0] = hn::ReorderWidenMulAccumulate(
              kInts, levels[i % 2], hn::BitCast(kShorts, hn::Set(kInts, both)), own[0], own[1]);
        }
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < 2 * Rows; ++i) {
      const Ints sum = hn::RearrangeToOddPlusEven(sums[i / 2][i % 2][0], sums[i / 2][i % 2][1]);
      float* to = product.sums + i / 2 * product.sums_stride + (first + i % 2 * kLanes);
      store(hn::MulAdd(hn::ConvertTo(kFloats, sum), splat(units[i / 2]), load(to)), to);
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
  const BFloat16* zeros = keys.key_zeros();
  const uint8_t* scales = keys.key_scales();
  for (int64_t row = 0; row < product.count; ++row) {
    const float* query = product.x + row * product.x_stride;
    Floats offsets = splat(0);
    for (int i = 0; i < size; i += kLanes) {
      const Floats elements = load(query + i);
      offsets = hn::MulAdd(elements, load_widened(zeros + i), offsets);
      store(hn::Mul(elements, load_key_scales(scales + i)), scaled + row * size + i);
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
