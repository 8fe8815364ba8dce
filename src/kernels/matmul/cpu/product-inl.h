// The product of a panel and some rows of floats: the inner loop of matmul and of attention.
#if defined(TARE_KERNELS_MATMUL_CPU_PRODUCT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TARE_KERNELS_MATMUL_CPU_PRODUCT_INL_H
#undef TARE_KERNELS_MATMUL_CPU_PRODUCT_INL_H
#else
#define TARE_KERNELS_MATMUL_CPU_PRODUCT_INL_H
#endif

#include <array>
#include <string_view>

#include "layouts/dense/cpu-inl.h"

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
constexpr int kDecodingRows = std::clamp(kRegisters / 2 / kParts, 1, 8);
constexpr int kWidenedRows = std::clamp(kRegisters * 3 / 4 / kParts, 1, 8);
// So many columns of floats take half of a 32 KiB first-level cache.
constexpr int kBlockColumns = 128;
constexpr int kFewRows = 12;

/// How more rows than kDecodingRows share a panel, a block of columns at a time.
struct Blocking {
  std::string_view name;
  int columns;
  /// Whether a block is decoded again for every few rows, rather than once into floats.
  bool decodes_again;
};

constexpr std::array kBlockings = {Blocking{"widen-32", 32, false}, Blocking{"widen-64", 64, false},
                                   Blocking{"widen-128", kBlockColumns, false},
                                   Blocking{"decode-32", 32, true},
                                   Blocking{"decode-128", 128, true}};

/// With few rows, short blocks let the next weights arrive during the arithmetic on the last.
constexpr const Blocking& usual_blocking(int rows) { return kBlockings[rows <= 32 ? 1 : 2]; }

/// Adds the next columns into the first min(count, Rows) rows, whose sums stay in registers. If
/// `Keeps`, there are that many rows, and the decoded columns are kept as a panel of floats.
template <int Rows, bool Keeps = false, class Reader>
HWY_NOINLINE void add_in_registers(Reader& cursor, int columns, const Product& product,
                                   float* kept = nullptr) {
  if constexpr (Rows > 1 && !Keeps) {
    if (product.count < Rows) return add_in_registers<Rows - 1>(cursor, columns, product);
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
  Reader reader = cursor;  // Copies, which no store can be thought to change.
  const Product to = product;
  reader.read(columns, [&](int64_t column, int part, Floats weights) TARE_SIMD_LAMBDA {
    if constexpr (Keeps) store(weights, &kept[column * kPanelRows + int64_t{part} * kLanes]);
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) {
      sums[row][part] = hn::MulAdd(weights, splat(x[row][column]), sums[row][part]);
    }
  });
  cursor = reader;
#pragma GCC unroll 8
  for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 8
    for (int part = 0; part < kParts; ++part) {
      store(sums[row][part], &to.sums[row * to.sums_stride + int64_t{part} * kLanes]);
    }
  }
}

/// Every path adds in the same order, so a row's sums do not depend on how many rows there are.
template <class Reader>
void add_product(Reader reader, int columns, const Product& product, const Blocking& blocking) {
  if (product.count <= kDecodingRows) {
    add_in_registers<kDecodingRows>(reader, columns, product);
    return;
  }
  const bool few = product.count <= kFewRows;
  for (int left = 0; left < columns; left += blocking.columns) {
    const int width = std::min(blocking.columns, columns - left);
    if (blocking.decodes_again) {
      const Reader start = reader;
      for (int row = 0; row < product.count; row += kDecodingRows) {
        reader = start;
        add_in_registers<kDecodingRows>(reader, width, product.from(row, left));
      }
      continue;
    }
    HWY_ALIGN float widened[kBlockColumns * kPanelRows];
    add_in_registers<kDecodingRows, true>(reader, width, product.from(0, left), widened);
    for (int row = kDecodingRows; row < product.count; row += kWidenedRows) {
      const Product rows = product.from(row, left);
      for (int next = kWidenedRows; !few && next < std::min(2 * kWidenedRows, rows.count); ++next) {
        prefetch(rows.x, 4 * rows.x_stride * next, 4 * width);
      }
      DenseReader<float, 1, true> floats{widened};
      add_in_registers<kWidenedRows>(floats, width, rows);
    }
  }
}

template <class Reader>
void add_product(Reader reader, int columns, const Product& product) {
  add_product(reader, columns, product, usual_blocking(product.count));
}

}  // namespace tare::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
