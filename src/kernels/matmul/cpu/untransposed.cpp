// Threads unpack a slab of rows that fits their caches. Each 32 of its columns are then a panel of
// the transpose, which takes the matmul's inner loop. So a sum is one chain, down all the rows.
#include "kernels/matmul/cpu/untransposed.h"

#include <hwy/aligned_allocator.h>

#include <new>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/matmul/cpu/untransposed.cpp"
#include <hwy/foreach_target.h>

#include "kernels/matmul/cpu/product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tare::HWY_NAMESPACE {
namespace {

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

void restore_order(float* sums) {
  float read[kPanelRows];
  std::copy_n(sums, kPanelRows, read);
#pragma GCC unroll 32
  for (int i = 0; i < kPanelRows; ++i) sums[slot_of<BFloat16>(i)] = read[i];
}

}  // namespace

void multiply_untransposed(dev::Cpu& device, const PackedMatrix& matrix, const Rows& x,
                           const Rows& out) {
  const int panels = ceil_div(out.width, kPanelRows);
  const int slab_rows = std::min(x.width, kPanelRows * std::clamp(device.threads(), 4, 32));
  // An odd stride in cache lines spreads a panel over all the sets of a cache.
  Rows slab{nullptr, DType::kBF16, slab_rows, out.width, int64_t{panels | 1} * kPanelRows};
  const auto memory = hwy::AllocateAligned<BFloat16>(slab.count * slab.stride);
  if (!memory) throw std::bad_alloc();
  slab.data = memory.get();
  for (int row = 0; row < slab.count; ++row) {
    std::fill(slab.row<BFloat16>(row) + slab.width, slab.row<BFloat16>(row + 1), BFloat16{});
  }
  for (int first = 0; first < x.width; first += slab_rows) {
    slab.count = std::min(slab_rows, x.width - first);
    matrix.unpack_rows(first, slab);
    device.pool.run(panels, [&](int panel, int) HWY_ATTR {
      const int left = panel * kPanelRows;
      for (int row = 0; first == 0 && row < x.count; ++row) {
        std::fill_n(out.row(row) + left, kPanelRows, 0.0F);
      }
      add_product(SlabReader{slab.row<BFloat16>(0) + left, slab.stride}, slab.count,
                  {x.row(0) + first, x.stride, out.row(0) + left, out.stride, x.count});
      for (int row = 0; first + slab.count == x.width && row < x.count; ++row) {
        restore_order(out.row(row) + left);
      }
    });
  }
}

}  // namespace tare::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
#include "device/dispatch.h"

namespace tare {

HWY_EXPORT(multiply_untransposed);

void cpu::multiply_untransposed(dev::Cpu& device, const PackedMatrix& matrix, const Rows& x,
                                const Rows& out) {
  TARE_DISPATCH(multiply_untransposed)(device, matrix, x, out);
}

}  // namespace tare
#endif
