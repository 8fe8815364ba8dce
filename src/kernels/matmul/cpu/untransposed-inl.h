// The product of some rows and a BF16 matrix as it stands, where a matmul takes its transpose.
//
// A task takes a band of columns, and unpacks it a slab at a time into its own cache. Each 32
// columns of a slab are a panel of the transpose, so a sum is one chain of the matmul's inner loop.
#if defined(TARE_KERNELS_MATMUL_CPU_UNTRANSPOSED_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TARE_KERNELS_MATMUL_CPU_UNTRANSPOSED_INL_H
#undef TARE_KERNELS_MATMUL_CPU_UNTRANSPOSED_INL_H
#else
#define TARE_KERNELS_MATMUL_CPU_UNTRANSPOSED_INL_H
#endif

#include <hwy/aligned_allocator.h>

#include <new>

#include "kernels/matmul/cpu/unpack-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tare::HWY_NAMESPACE {

constexpr int kBandColumns = 1024;
constexpr int kSlabRows = 128;

/// Reads 32 neighbours from each row of a slab. It gives the even ones first, and then the odd.
struct SlabReader {
  const BFloat16* next;
  int64_t stride;

  template <class Use>
  HWY_INLINE void read(int rows, const Use& use) {
    for (int row = 0; row < rows; ++row, next += stride) {
      prefetch(next + kPanelRows, 0, kCacheLine);
      const auto* slots = reinterpret_cast<const uint8_t*>(next);
#pragma GCC unroll 4
      for (int index = 0; index < kParts / 2; ++index, slots += kVectorBytes) {
        use_slots(hn::Load(kBytes, slots), row, index, use);
      }
    }
  }
};

inline void restore_order(float* sums) {
  float read[kPanelRows];
  std::copy_n(sums, kPanelRows, read);
#pragma GCC unroll 32
  for (int i = 0; i < kPanelRows; ++i) sums[slot_of<BFloat16>(i)] = read[i];
}

/// `out` is the band, which begins at column `left` of the matrix.
template <class Format>
void multiply_band(const Format& matrix, int left, const Rows& x, const Rows& out) {
  const int padded = round_up(out.width, kPanelRows);
  // An odd stride in cache lines spreads a panel over all the sets of a cache.
  const int64_t stride = padded | kPanelRows;
  const auto memory = hwy::AllocateAligned<BFloat16>(kSlabRows * stride);
  if (!memory) throw std::bad_alloc();
  const Rows slab{memory.get(), DType::kBF16, kSlabRows, out.width, stride};
  for (int row = 0; row < kSlabRows; ++row) {
    std::fill_n(slab.row<BFloat16>(row) + out.width, padded - out.width, BFloat16{});
  }
  for (int row = 0; row < out.count; ++row) std::fill_n(out.row(row), padded, 0.0F);

  for (int top = 0; top < x.width; top += kSlabRows) {
    const int rows = std::min(kSlabRows, x.width - top);
    for (int row = 0; row < rows; row += kPanelRows) {
      auto reader = reader_of(matrix, (top + row) / kPanelRows);
      reader.skip(left);
      unpack_panel(reader, slab.slice(row, std::min(kPanelRows, rows - row)));
    }
    for (int column = 0; column < padded; column += kPanelRows) {
      add_product(SlabReader{slab.row<BFloat16>(0) + column, stride}, rows,
                  {x.row(0) + top, x.stride, out.row(0) + column, out.stride, x.count});
    }
  }
  for (int row = 0; row < out.count; ++row) {
    for (int column = 0; column < padded; column += kPanelRows)
      restore_order(out.row(row) + column);
  }
}

template <class Format>
void multiply_bands(ThreadPool& pool, const Format& matrix, const Rows& x, const Rows& out) {
  const int bands = round_up(ceil_div(out.width, kBandColumns), pool.threads());
  const int width = round_up(ceil_div(out.width, bands), kPanelRows);
  pool.run(ceil_div(out.width, width), [&](int band, int) HWY_ATTR {
    const int left = band * width;
    multiply_band(matrix, left, x, out.slice_columns(left, std::min(width, out.width - left)));
  });
}

}  // namespace tare::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
