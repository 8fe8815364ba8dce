// The passes of one tile on the CPU, through all of its layers at once.
//
// Each layer keeps the points that it knows as a packed grid, which a pass reads and writes anew
// with the new points between the old. So every load is a plain vector, whatever the spacing. A
// loop writes up to a vector past its end, where a later one writes again, or there is padding.
#if defined(TARE_CODECS_ARRAY_SWEEP_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TARE_CODECS_ARRAY_SWEEP_INL_H
#undef TARE_CODECS_ARRAY_SWEEP_INL_H
#else
#define TARE_CODECS_ARRAY_SWEEP_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <span>
#include <utility>

#include "codecs/array/workspace.h"

HWY_BEFORE_NAMESPACE();
namespace tare::array::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

enum class Direction : uint8_t { kEncode, kDecode };

template <class T>
using Tag = hn::ScalableTag<T>;

template <class T>
HWY_INLINE void copy_row(const T* from, int count, T* to) {
  constexpr Tag<T> d;
  for (int i = 0; i < count; i += hn::MaxLanes(d)) hn::StoreU(hn::LoadU(d, from + i), d, to + i);
}

/// Copies positions kFirst, kFirst + 2 and so on.
template <int kFirst, class T>
HWY_INLINE void copy_alternate(const T* from, int count, T* to) {
  constexpr Tag<T> d;
  constexpr int kLanes = hn::MaxLanes(d);
  for (int i = 0; i < count; i += kLanes) {
    const auto low = hn::LoadU(d, from + 2 * i);
    const auto high = hn::LoadU(d, from + 2 * i + kLanes);
    hn::StoreU(kFirst == 0 ? hn::ConcatEven(d, high, low) : hn::ConcatOdd(d, high, low), d, to + i);
  }
}

/// Copies the points of a pass's grid that were known before it.
template <class T>
void decimate(const Pass& pass, const T* from, T* to) {
  const int inner = pass.inner();
  const int known = ceil_div(pass.length(), 2);
  if (inner == 1 && pass.length() % 2 == 0)
    return copy_alternate<0>(from, pass.outer() * known, to);
  for (int slab = pass.outer(); slab > 0; --slab, from += pass.length() * inner) {
    if (inner == 1) copy_alternate<0>(from, known, to);
    for (int i = 0; inner > 1 && i < known; ++i) {
      copy_row(from + 2 * i * inner, inner, to + i * inner);
    }
    to += known * inner;
  }
}

/// An encoder finds the values in the workspace's tile, and both directions find NaNs in its holes.
/// A decoder leaves the values in grid 0 of its last layer.
template <class T, Direction kDirection, bool kHasHoles>
class Sweep {
 public:
  Sweep(const TilePlan& plan, int layers, Workspace<T>& space)
      : plan_(plan), layers_(layers), space_(space) {
    std::ranges::fill(centres_, static_cast<T>(plan.centre));
  }

  void run(const TileShape& shape) {
    Pass passes[kMaxPasses];
    const int count = list_passes(plan_, shape, passes);
    // The values on the grid before each pass, and after the last.
    T* pyramid[kMaxPasses + 1];
    pyramid[count] = space_.tile();
    for (int i = count - 1; i >= 0; --i) {
      pyramid[i] = pyramid[i + 1] + passes[i].grid.volume() + kPadding;
      if (kReadsValues) decimate(passes[i], pyramid[i + 1], pyramid[i]);
    }
    for (int i = -1; i < count; ++i) {
      list_steps(plan_, count - 1 - i, steps_);
      for (int layer = 0; layer < layers_; ++layer) {
        known_[layer] = space_.grid(layer, (count - i) % 2);
        next_[layer] = i + 1 < count ? space_.grid(layer, (count - i + 1) % 2) : nullptr;
      }
      if (!kEncodes && i + 1 == count) next_[layers_ - 1] = space_.grid(layers_ - 1, 0);
      if (i < 0) {
        first_point(pyramid[0][0]);
      } else if (passes[i].inner() == 1) {
        run_pass<true>(passes[i], pyramid[i + 1]);
      } else {
        run_pass<false>(passes[i], pyramid[i + 1]);
      }
    }
  }

 private:
  static constexpr bool kEncodes = kDirection == Direction::kEncode;
  static constexpr bool kReadsValues = kEncodes || kHasHoles;
  static constexpr Tag<T> kTag{};
  static constexpr int kLanes = hn::MaxLanes(kTag);
  static constexpr int kBatch =
      2048 / sizeof(T);  // What the loops hand on stays in the first cache.
  static constexpr int kMaxRuns = 64;
  static constexpr int kEdges = 2 * kLanes + 2;
  using Vector = hn::Vec<Tag<T>>;

  /// New points of one row. Offsets count values in a layer's grids.
  struct Run {
    int count;
    int first;    ///< Of those in the row.
    int left;     ///< The first point's left neighbour.
    int target;   ///< Its place in the next grid.
    int carried;  ///< How many known points, from that neighbour on, move there with the run.
    int at;       ///< Across rows, its position along the pass's axis.
  };

  void first_point(const T& value) {
    if (kReadsValues) values_[0] = value;
    for (int layer = 0; layer < layers_; ++layer) {
      predicted_[0] = 0;
      refine(layer, 0, 1);
      if (next_[layer] != nullptr) next_[layer][0] = restored_[0];
    }
  }

  /// Works on batches of runs, so that the loop which does most is long even where rows are short.
  template <bool kAlongRows>
  void run_pass(const Pass& pass, const T* values) {
    const int length = pass.length();
    const int inner = pass.inner();
    const int known = ceil_div(length, 2);
    Run runs[kMaxRuns];
    int listed = 0;
    int count = 0;
    int symbol = pass.first_symbol;
    const auto flush = [&]() HWY_ATTR {
      for (int layer = 0; layer < layers_; ++layer) {
        predict<kAlongRows>({runs, runs + listed}, pass, known_[layer]);
        refine(layer, symbol, count);
        if (next_[layer] == nullptr) continue;
        place<kAlongRows>({runs, runs + listed}, inner, known_[layer], next_[layer]);
      }
      symbol += std::exchange(count, 0);
      listed = 0;
    };
    const auto add = [&](const Run& run) HWY_ATTR {
      if (listed == kMaxRuns || count + run.count > kBatch) flush();
      if (kReadsValues && kAlongRows)
        copy_alternate<1>(values + run.target - 1, run.count, values_ + count);
      if (kReadsValues && !kAlongRows) copy_row(values + run.target, run.count, values_ + count);
      runs[listed++] = run;
      count += run.count;
    };
    const int slabs = pass.outer();
    if (kAlongRows) prepare_rows(pass, slabs * known);
    for (int slab = 0; joined_ > 0 && kAlongRows && slab < slabs; slab += joined_) {
      const int points = std::min(joined_, slabs - slab) * known;
      add({points, 0, slab * known, slab * length + 1, points});
    }
    for (int slab = 0; (joined_ == 0 || !kAlongRows) && slab < slabs; ++slab) {
      for (int first = 0; kAlongRows && first < known; first += kBatch) {
        add({std::min(kBatch, length / 2 - first), first, slab * known + first,
             slab * length + 2 * first + 1, std::min(kBatch, known - first)});
      }
      for (int at = 1; !kAlongRows && at <= length; at += 2) {
        for (int first = 0; first < inner; first += kBatch) {
          add({at < length ? std::min(kBatch, inner - first) : 0, first,
               (slab * known + at / 2) * inner + first, (slab * length + at) * inner + first,
               first == 0 ? inner : 0, at});
        }
      }
    }
    flush();
  }

  /// Short rows of even length are joined, and the stencils of a whole run of them are listed. Of
  /// another row, those of most of its middle are cut out.
  void prepare_rows(const Pass& pass, int known) {
    const int points = pass.length() / 2;
    joined_ = pass.length() % 2 == 0 ? std::min(kBatch / points, pass.outer()) : 0;
    cut_ = joined_ > 0 ? 0 : std::max(points - kEdges, 0);
    for (int i = 0; i < (joined_ > 0 ? points : kEdges + kLanes); ++i) {
      const int at = 2 * (i < kLanes ? i : i + cut_) + 1;
      const auto stencil = Stencil<T>::of(pass.spline, at, pass.length());
      weights_[0][i] = stencil.far_left;
      weights_[1][i] = stencil.left;
      weights_[2][i] = stencil.right;
      weights_[3][i] = stencil.far_right;
    }
    for (int done = points; done < joined_ * points; done *= 2) {
      for (T* row : weights_) std::copy_n(row, std::min(done, joined_ * points - done), row + done);
    }
    // A neighbour that does not exist has no weight, but must not be a NaN.
    for (int layer = 0; layer < layers_; ++layer) {
      known_[layer][-1] = known_[layer][known] = known_[layer][known + 1] = 0;
    }
  }

  static HWY_INLINE Vector load(const T* from) { return hn::LoadU(kTag, from); }
  static HWY_INLINE Vector splat(double value) { return hn::Set(kTag, static_cast<T>(value)); }

  template <bool kAlongRows>
  HWY_INLINE void predict(std::span<const Run> runs, const Pass& pass, const T* known) {
    const int length = pass.length();
    const int inner = kAlongRows ? 1 : pass.inner();
    const int cut = cut_;
    T* to = predicted_;
    for (const Run run : runs) {
      const T* left = known + run.left;
      const T* far_left = left - (kAlongRows || run.at >= 3 ? inner : 0);
      const T* right = left + (kAlongRows || run.at + 1 < length ? inner : 0);
      const T* far_right = left + (kAlongRows || run.at + 3 < length ? 2 * inner : 0);
      int64_t i = 0;
      const auto store_sum = [&](Vector a, Vector b, Vector c, Vector d) HWY_ATTR {
        const Vector sum = (a * load(far_left + i) + b * load(left + i)) +
                           (c * load(right + i) + d * load(far_right + i));
        hn::StoreU(sum, kTag, to + i);
      };
      const auto up_to = [&](int end, Vector a, Vector b, Vector c, Vector d) HWY_ATTR {
        for (; i < end; i += kLanes) store_sum(a, b, c, d);
      };
      const auto by_table = [&](int end, int64_t edge) HWY_ATTR {
        up_to(end, load(weights_[0] + edge), load(weights_[1] + edge), load(weights_[2] + edge),
              load(weights_[3] + edge));
      };
      if (kAlongRows && joined_ > 0) {
        for (; i < run.count; i += kLanes) {
          store_sum(load(weights_[0] + i), load(weights_[1] + i), load(weights_[2] + i),
                    load(weights_[3] + i));
        }
      } else if constexpr (kAlongRows) {
        if (run.first == 0) by_table(1, 0);
        by_table(std::min(run.count, cut + kLanes + 1 - run.first), kLanes);
        while (i < run.count) by_table(i + 1, run.first + i - cut);
      } else {
        const auto stencil = Stencil<T>::of(pass.spline, run.at, length);
        up_to(run.count, splat(stencil.far_left), splat(stencil.left), splat(stencil.right),
              splat(stencil.far_right));
      }
      to += run.count;
    }
  }

  HWY_NOINLINE void refine(int layer, int first_symbol, int count) {
    const Vector centre = splat(plan_.centre);
    const Vector radius = splat(plan_.radius);
    const Vector rounder = splat(kRounder<T>);
    const Vector layer_reach = splat(steps_[layer].reach);
    const Vector size = splat(steps_[layer].size);
    const Vector inverse = splat(steps_[layer].inverse);
    const T* before = layer == 0 ? centres_ : restored_;
    uint8_t* symbols = space_.symbols(1 + layer) + first_symbol;
    for (int64_t i = 0; i < count; i += kLanes) {
      const Vector value = kReadsValues ? load(values_ + i) : centre;
      const auto is_ordinary = value == value;  // NOLINT(misc-redundant-expression)
      const auto unless_hole = [&](Vector usual, Vector other) HWY_ATTR {
        return kHasHoles ? hn::IfThenElse(is_ordinary, usual, other) : usual;
      };
      const Vector middle = unless_hole(load(before + i), centre);
      const Vector reach = unless_hole(layer_reach, radius);
      const Vector predicted = load(predicted_ + i);
      const Vector base = hn::Min(hn::Max(predicted, middle - reach), middle + reach);
      // Steps count towards the middle, where there is more room.
      const Vector sign = hn::And(middle - predicted, hn::SignBit(kTag));
      Vector rounded;
      if constexpr (kEncodes) {
        rounded = (unless_hole(value, base) - base) * hn::Xor(inverse, sign) + rounder;
        store_nibbles(rounded, symbols + i);
      } else {
        rounded = load_nibbles(symbols + i);
      }
      hn::Store(base + (rounded - rounder) * hn::Xor(size, sign), kTag, restored_ + i);
    }
  }

  /// Writes the new points, and the known ones among them, to the next grid.
  template <bool kAlongRows>
  HWY_INLINE void place(std::span<const Run> runs, int inner, const T* known, T* next) {
    const T* from = restored_;
    for (const Run run : runs) {
      for (int64_t i = 0; kAlongRows && i < run.carried; i += kLanes) {
        hn::StoreInterleaved2(load(known + run.left + i), load(from + i), kTag,
                              next + run.target - 1 + 2 * i);
      }
      if (!kAlongRows) {
        copy_row(known + run.left, run.carried, next + run.target - inner);
        copy_row(from, run.count, next + run.target);
      }
      from += run.count;
    }
  }

  static constexpr hn::Rebind<uint8_t, Tag<T>> kByteTag{};
  static constexpr hn::RebindToUnsigned<Tag<T>> kBitsTag{};

  static HWY_INLINE void store_nibbles(Vector rounded, uint8_t* to) {
    hn::StoreU(hn::TruncateTo(kByteTag, hn::BitCast(kBitsTag, rounded)), kByteTag, to);
  }

  static HWY_INLINE Vector load_nibbles(const uint8_t* from) {
    const auto words =
        hn::ShiftRight<4>(hn::PromoteTo(hn::Rebind<uint32_t, Tag<T>>(), hn::LoadU(kByteTag, from)));
    const Vector zero = hn::Set(kTag, kRounder<T> - kNoStep);
    if constexpr (sizeof(T) == 4) {
      return hn::Or(zero, hn::BitCast(kTag, words));
    } else {
      return hn::Or(zero, hn::BitCast(kTag, hn::PromoteTo(kBitsTag, words)));
    }
  }

  // Of a batch. Zeros keep the lanes past its end from being slow, as subnormal numbers are.
  alignas(64) T centres_[kBatch + 2 * kLanes];
  alignas(64) T values_[kBatch + 2 * kLanes] = {};
  alignas(64) T predicted_[kBatch + 2 * kLanes] = {};
  alignas(64) T restored_[kBatch + 2 * kLanes] = {};
  alignas(64) T weights_[4][kBatch + kLanes] = {};
  const TilePlan& plan_;
  int layers_;
  int cut_ = 0;
  int joined_ = 0;  // The rows in a run, if they are joined.
  Workspace<T>& space_;
  Step<T> steps_[kMaxRungs];
  T* known_[kMaxRungs];
  T* next_[kMaxRungs];  // Null where nothing will read it.
};

}  // namespace tare::array::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
