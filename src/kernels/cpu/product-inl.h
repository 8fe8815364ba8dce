// The product of a panel and some rows of floats: the inner loop of matmul and of attention.
#if defined(TARE_KERNELS_CPU_PRODUCT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TARE_KERNELS_CPU_PRODUCT_INL_H
#undef TARE_KERNELS_CPU_PRODUCT_INL_H
#else
#define TARE_KERNELS_CPU_PRODUCT_INL_H
#endif

#include "formats/dense/reader-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tare::HWY_NAMESPACE {

/// sums[r][i] += x[r][c] * panel[i][c] for each of `count` rows r, column after column.
struct Product {
  const float* x;
  int64_t x_stride;
  float* sums;
  int64_t sums_stride;
  int count;

  [[nodiscard]] Product from(int row, int column) const {
    return {x + row * x_stride + column, x_stride, sums + row * sums_stride, sums_stride,
            count - row};
  }
};

// How many rows' sums fit the registers: beside a decoder's needs, and beside plain floats.
constexpr int kDecodingRows = std::clamp(kRegisters / 2 / kParts, 1, 4);
constexpr int kWidenedRows = std::clamp(kRegisters * 3 / 4 / kParts, 1, 8);
// With more rows than this, decoding once into floats beats decoding for each group of rows.
constexpr int kMostDecodingRows = 2 * kDecodingRows;
// So many columns of floats take half of a 32 KiB first-level cache.
constexpr int kBlockColumns = 128;

/// Adds the next columns into the first min(count, Rows) rows, whose sums stay in registers.
template <int Rows, class Reader>
HWY_NOINLINE Reader add_in_registers(Reader reader, int columns, const Product& product) {
  if constexpr (Rows > 1) {
    if (product.count < Rows) return add_in_registers<Rows - 1>(reader, columns, product);
  }
  const float* x[Rows];
  Floats sums[Rows][kParts];
#pragma GCC unroll 8
  for (int row = 0; row < Rows; ++row) {
    x[row] = product.x + row * product.x_stride;
#pragma GCC unroll 8
    for (int part = 0; part < kParts; ++part) {
      sums[row][part] = load(&product.sums[row * product.sums_stride + int64_t{part} * kLanes]);
    }
  }
  reader.read(columns, [&](int column, int part, Floats weights) TARE_SIMD_LAMBDA {
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) {
      sums[row][part] = hn::MulAdd(weights, splat(x[row][column]), sums[row][part]);
    }
  });
  const Product to = product;  // A copy, which the stores below cannot be thought to change.
#pragma GCC unroll 8
  for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 8
    for (int part = 0; part < kParts; ++part) {
      store(sums[row][part], &to.sums[row * to.sums_stride + int64_t{part} * kLanes]);
    }
  }
  return reader;
}

/// Decodes the next columns into a panel of floats.
template <class Reader>
HWY_NOINLINE Reader widen_columns(Reader reader, int columns, float* panel) {
  reader.read(columns, [panel](int column, int part, Floats weights) TARE_SIMD_LAMBDA {
    store(weights, &panel[column * kPanelRows + part * kLanes]);
  });
  return reader;
}

/// Every path adds in the same order, so a row's sums do not depend on how many rows there are.
template <class Reader>
void add_product(Reader reader, int columns, const Product& product) {
  if (product.count <= kDecodingRows) {
    add_in_registers<kDecodingRows>(reader, columns, product);
    return;
  }
  for (int left = 0; left < columns; left += kBlockColumns) {
    const int width = std::min(kBlockColumns, columns - left);
    if (product.count <= kMostDecodingRows) {
      const Reader start = reader;
      for (int row = 0; row < product.count; row += kDecodingRows) {
        reader = add_in_registers<kDecodingRows>(start, width, product.from(row, left));
      }
      continue;
    }
    HWY_ALIGN float widened[kBlockColumns * kPanelRows];
    reader = widen_columns(reader, width, widened);
    for (int row = 0; row < product.count; row += kWidenedRows) {
      const Product rows = product.from(row, left);
      for (int next = kWidenedRows; next < std::min(2 * kWidenedRows, rows.count); ++next) {
        prefetch(rows.x, 4 * rows.x_stride * next, 4 * width);
      }
      add_in_registers<kWidenedRows>(DenseReader<float, true>{widened}, width, rows);
    }
  }
}

}  // namespace tare::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
