// Attention's two products with an encoded page. Scales fold into the other operand, whose scaled
// rows go to `scaled`, and the levels then take the matmul's inner loop.
#if defined(TARE_KERNELS_CPU_CODED_PRODUCT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TARE_KERNELS_CPU_CODED_PRODUCT_INL_H
#undef TARE_KERNELS_CPU_CODED_PRODUCT_INL_H
#else
#define TARE_KERNELS_CPU_CODED_PRODUCT_INL_H
#endif

#include "formats/kv/reader-inl.h"
#include "kernels/cpu/product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tare::HWY_NAMESPACE {

HWY_INLINE void add_levels(const kv::Head& head, const float* x, const Product& product) {
  head.with_code([&]<class Code>(Code code) HWY_ATTR {
    for (int first = 0; first < head.rows(); first += kPanelRows) {
      add_product(LevelReader<Code>{code, head.word<Code>(first, 0)}, head.columns(),
                  {x, head.columns(), product.sums + first, product.sums_stride, product.count});
    }
  });
}

/// The product's rows are padded queries. Its sums are written, not added to.
inline void add_coded_scores(const kv::Head& keys, const Product& product, float* scaled) {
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
inline void add_coded_values(const kv::Head& values, const Product& product, float* scaled) {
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
