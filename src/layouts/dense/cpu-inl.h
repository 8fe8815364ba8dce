// The SIMD decoder of dense panels. KV pages and widened weights are such panels too.
#if defined(TARE_LAYOUTS_DENSE_CPU_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TARE_LAYOUTS_DENSE_CPU_INL_H
#undef TARE_LAYOUTS_DENSE_CPU_INL_H
#else
#define TARE_LAYOUTS_DENSE_CPU_INL_H
#endif

#include "device/cpu.h"
#include "layouts/dense/panels.h"
#include "layouts/panel-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tare::HWY_NAMESPACE {

/// Reads multiples of `PlaneCount` columns. Unless they are `Cached`, it prefetches `ahead` bytes
/// further on.
template <class T, int PlaneCount = 1, bool Cached = false>
struct DenseReader {
  const T* next;
  int64_t ahead = kPrefetchBytes;
  int64_t plane_elements = 0;

  void skip(int columns) { next += int64_t{columns} / PlaneCount * kPanelRows; }

  template <class Use>
  HWY_INLINE void read(int columns, const Use& use) {
#pragma GCC unroll 2
    for (int column = 0; column < columns; column += PlaneCount, next += kPanelRows) {
#pragma GCC unroll 4
      for (int plane = 0; plane < PlaneCount; ++plane) {
        read_column(next + plane * plane_elements, column + plane, use);
      }
    }
  }

 private:
  template <class Use>
  HWY_INLINE void read_column(const T* from, int column, const Use& use) const {
    if constexpr (!Cached) prefetch(from, ahead, kPanelRows * sizeof(T));
    if constexpr (std::is_same_v<T, BFloat16>) {
      const auto* slots = reinterpret_cast<const uint8_t*>(from);
#pragma GCC unroll 4
      for (int index = 0; index < kParts / 2; ++index, slots += kVectorBytes) {
        use_slots(hn::Load(kBytes, slots), column, index, use);
      }
    } else {
#pragma GCC unroll 8
      for (int part = 0; part < kParts; ++part, from += kLanes) use(column, part, widened(from));
    }
  }

  HWY_INLINE static Floats widened(const float* from) { return hn::Load(kFloats, from); }

  HWY_INLINE static Floats widened(const Float16* from) {
    const hn::Rebind<uint16_t, hn::ScalableTag<float>> bits;
    const hn::Rebind<hwy::float16_t, hn::ScalableTag<float>> halves;
    return hn::PromoteTo(kFloats, hn::BitCast(halves, hn::Load(bits, &from->bits)));
  }
};

template <class T>
HWY_INLINE auto reader_of(const DensePanels<T>& matrix, int panel) {
  return DenseReader<T, DensePanels<T>::kPlanes>{matrix.column(panel, 0), kPrefetchBytes,
                                                 matrix.plane_elements()};
}

template <class Hold>
void pack_dense(dev::Cpu& device, const TensorSource& source, Weights /*weights*/,
                const Hold& hold) {
  if (!source.encoding.is_plain()) return;
  with_type(source.dtype,
            [&]<class T>(T) { hold(DensePanels<T>(source, device.pool, device.weights)); });
}

}  // namespace tare::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
