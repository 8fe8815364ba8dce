// Rows of F32, F64 or BF16 features as vectors of their sums' type.
#if defined(TARE_KERNELS_SPARSE_CPU_FEATURES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TARE_KERNELS_SPARSE_CPU_FEATURES_INL_H
#undef TARE_KERNELS_SPARSE_CPU_FEATURES_INL_H
#else
#define TARE_KERNELS_SPARSE_CPU_FEATURES_INL_H
#endif

#include "core/simd-inl.h"
#include "kernels/sparse/pattern.h"

HWY_BEFORE_NAMESPACE();
namespace tare::HWY_NAMESPACE {

template <class T>
struct FeatureLanes {
  using Sum = csr::SumOf<T>;
  static constexpr hn::ScalableTag<Sum> kTag{};
  static constexpr int kCount = hn::MaxLanes(kTag);
  using Vector = hn::Vec<hn::ScalableTag<Sum>>;

  static HWY_INLINE Vector load(const T* from) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      const hn::Rebind<uint16_t, hn::ScalableTag<float>> halves;
      const auto words = hn::PromoteTo(kWords, hn::LoadU(halves, &from->bits));
      return hn::BitCast(kTag, hn::ShiftLeft<16>(words));
    } else {
      return hn::LoadU(kTag, from);
    }
  }

  /// The first `count` lanes. The others hold whatever follows, if that lies before `end`.
  static HWY_INLINE Vector load_some(const T* from, int count, const T* end) {
    if (HWY_LIKELY(end - from >= kCount)) return load(from);
    T copy[kCount] = {};
    std::copy_n(from, count, copy);
    return load(copy);
  }

  static HWY_INLINE void store(Vector sums, T* to) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      const hn::ScalableTag<int32_t> ints;
      const hn::Rebind<uint16_t, decltype(ints)> halves;
      const auto bits = hn::BitCast(kWords, sums);
      const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(kWords, 1));
      const auto rounded = hn::ShiftRight<16>(hn::Add(hn::Add(bits, hn::Set(kWords, 0x7fff)), odd));
      const auto kept =
          hn::IfThenElse(hn::RebindMask(kWords, hn::IsNaN(sums)), hn::Set(kWords, 0x7fff), rounded);
      hn::StoreU(hn::DemoteTo(halves, hn::BitCast(ints, kept)), halves, &to->bits);
    } else {
      hn::StoreU(sums, kTag, to);
    }
  }

  static HWY_INLINE void store_some(Vector sums, T* to, int count) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      T all[kCount];
      store(sums, all);
      std::copy_n(all, count, to);
    } else {
      hn::SafeCopyN(count, kTag, reinterpret_cast<const T*>(&sums), to);
    }
  }

  /// Where the rows' last element ends.
  static const T* end_of(const Rows& rows) {
    return rows.count == 0 ? nullptr : rows.row<T>(rows.count - 1) + rows.width;
  }
};

}  // namespace tare::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
