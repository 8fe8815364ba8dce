// A tile of an error-bounded array: its passes, and the steps of its layers, for host and device.
// docs/formats/array.md specifies the arithmetic.
//
// A layer knows each value to within the step of the layer before it. It interpolates the value
// from its own earlier points, moves that prediction into the known interval, and stores how many
// of its steps the value lies from there. Steps shrink by ten at most, so that count fits a nibble.
// Dropping the bit planes of one layer would be simpler, but their errors add up from level to
// level, and a reader has to allow for the worst.
#pragma once

#include <cstdint>

#include "core/numeric.h"

// For short loops whose arrays must stay in registers. nvcc unrolls those unasked.
#ifdef __CUDACC__
#define TARE_UNROLL
#else
#define TARE_UNROLL _Pragma("GCC unroll 8")
#endif

namespace tare::array {

constexpr int kAxes = 4;
constexpr int kMaxTileValues = 1 << 18;
constexpr int kMaxPasses = 22;  ///< Each axis may round its share of those 18 bits up.
constexpr int kMaxRungs = 16;
constexpr int kRungRatio = 10;
constexpr int kMaxSpecials = 15;
constexpr int kMaxTightening = 64;
constexpr int kTightenedDepth = 8;  ///< Coarser passes are tightened no further.
constexpr int kNoStep = 5;          ///< The nibble of a value that lies at its prediction.

template <class T>
struct PerAxis {
  T of[kAxes];

  TARE_HOST_DEVICE T& operator[](int axis) { return of[axis]; }
  TARE_HOST_DEVICE const T& operator[](int axis) const { return of[axis]; }
  /// The product from `first` up to `end`.
  [[nodiscard]] TARE_HOST_DEVICE T volume(int first = 0, int end = kAxes) const {
    T product = 1;
    for (int axis = 0; axis < kAxes; ++axis) product *= axis >= first && axis < end ? of[axis] : 1;
    return product;
  }
};

using TileShape = PerAxis<int>;
using Extents = PerAxis<int64_t>;

/// Whether a magnitude is so large or a step so small that the arithmetic could leave the normal
/// numbers.
template <class T>
struct Limits {
  static constexpr double kLargest = sizeof(T) == 4 ? 0x1p100 : 0x1p1000;
  static constexpr double kSmallest = 1 / kLargest;
  static constexpr double kRounding = sizeof(T) == 4 ? 0x1p-24 : 0x1p-53;
};

template <class T>
using BitsOf = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;

enum class Spline : uint8_t {
  kLinear,
  kCubic,
  kSmooth,  ///< Cubic, and a line's last point is extrapolated rather than repeated.
};
constexpr int kSplines = 3;

/// All that is stored of a tile, apart from its symbols.
struct TilePlan {
  bool is_exact;  ///< If so, nothing else applies.
  double centre;
  double radius;  ///< No ordinary value is further from the centre.
  double finest;  ///< The half step of the last layer.
  int layers;     ///< They belong to the last rungs. The centre alone serves those before.
  uint8_t tightening[kMaxRungs];  ///< Of each layer's half step, in 256ths for each coarser pass.
  uint8_t axes[kMaxPasses];       ///< From the coarsest pass on.
  Spline splines[kMaxPasses];
  /// NaNs, infinities and fill values, which leave holes among the others.
  int specials;
  uint64_t special_bits[kMaxSpecials];
  int mask_axis;  ///< The one along which the holes are predicted.
};

template <class T>
TARE_HOST_DEVICE int count_layers(T radius, T finest) {
  int layers = 0;
  for (T half_step = finest; half_step < radius; ++layers) half_step *= kRungRatio;
  return layers;
}

TARE_HOST_DEVICE int count_passes(int length) {
  int passes = 0;
  while (1 << passes < length) ++passes;
  return passes;
}

TARE_HOST_DEVICE int count_passes(const TileShape& shape) {
  int passes = 0;
  for (const int length : shape.of) passes += count_passes(length);
  return passes;
}

/// A pass halves the spacing of the known points along one axis. The points that are known after it
/// form a grid of [outer][length][inner], of which the odd positions along `length` are new.
struct Pass {
  int axis;
  Spline spline;
  TileShape grid;
  TileShape spacing;
  int first_symbol;

  [[nodiscard]] TARE_HOST_DEVICE int outer() const { return grid.volume(0, axis); }
  [[nodiscard]] TARE_HOST_DEVICE int length() const { return grid[axis]; }
  [[nodiscard]] TARE_HOST_DEVICE int inner() const { return grid.volume(axis + 1); }
};

/// Fills `passes`, and returns their number. Symbol 0 is that of the tile's first point.
TARE_HOST_DEVICE int list_passes(const TilePlan& plan, const TileShape& shape, Pass* passes) {
  const int count = count_passes(shape);
  TileShape grid = shape;
  TileShape spacing = {1, 1, 1, 1};
  for (int i = count - 1; i >= 0; --i) {
    const int axis = plan.axes[i];
    passes[i] = {axis, plan.splines[i], grid, spacing, 0};
    grid[axis] = ceil_div(grid[axis], 2);
    spacing[axis] *= 2;
    passes[i].first_symbol = grid.volume();
  }
  return count;
}

/// Of the known points at -3, -1, 1 and 3 from a new one. One that does not exist has none.
template <class T>
struct Stencil {
  T far_left, left, right, far_right;

  /// For odd position `at` of a line.
  TARE_HOST_DEVICE static Stencil of(Spline spline, int at, int length) {
    const bool has_far_left = spline != Spline::kLinear && at >= 3;
    const bool has_far_right = spline != Spline::kLinear && at + 3 < length;
    if (at + 1 == length) {
      if (has_far_left && spline == Spline::kSmooth) return {-0.5, 1.5, 0, 0};
      return {0, 1, 0, 0};
    }
    if (has_far_left && has_far_right) return {-0.0625, 0.5625, 0.5625, -0.0625};
    if (has_far_left) return {-0.125, 0.75, 0.375, 0};
    if (has_far_right) return {0, 0.375, 0.75, -0.125};
    return {0, 0.5, 0.5, 0};
  }

  /// `point` is the new one, and its neighbours are `stride` apart.
  [[nodiscard]] TARE_HOST_DEVICE T predict(const T* point, int stride) const {
    const auto term = [&](T weight, int at) {
      return weight == 0 ? 0 : weight * point[at * stride];
    };
    return (term(far_left, -3) + term(left, -1)) + (term(right, 1) + term(far_right, 3));
  }
};

/// One layer's quantiser in one pass.
template <class T>
struct Step {
  T reach;  ///< How far a prediction may lie from the value of the layer before.
  T size;
  T inverse;
};

/// Adding this to a count of steps rounds it, and leaves its nibble in the lowest bits.
template <class T>
constexpr T kRounder = (sizeof(T) == 4 ? 0x1.8p23 : 0x1.8p52) + kNoStep;

/// Fills in every layer's step for a pass that `depth` others follow. Coarse points get finer
/// steps, since so many others are predicted from them.
template <class T>
TARE_HOST_DEVICE void list_steps(const TilePlan& plan, int depth, Step<T>* steps) {
  auto half_step = static_cast<T>(plan.finest);
  for (int layer = plan.layers - 1; layer >= 0; --layer, half_step *= kRungRatio) {
    steps[layer].size = half_step;
  }
  auto known = static_cast<T>(plan.radius);
  for (int layer = 0; layer < plan.layers; ++layer) {
    half_step = steps[layer].size;
    const T factor = static_cast<T>(256 - plan.tightening[layer]) / 256;
    for (int i = 0; i < depth && i < kTightenedDepth; ++i) half_step *= factor;
    if (half_step < known / kRungRatio) half_step = known / kRungRatio;
    // A prediction that stops half a step short of the interval's end needs one symbol fewer. But
    // fields often rest at the very end of their range, as ice does at zero.
    steps[layer] = {layer == 0 ? known : known - half_step, 2 * half_step, 1 / (2 * half_step)};
    known = half_step;
  }
}

/// How far before point `index` lies the one that predicts its place in the mask. Not for point 0.
TARE_HOST_DEVICE int mask_lag(int index, int stride) { return index < stride ? 1 : stride; }

}  // namespace tare::array
