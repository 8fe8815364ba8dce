// How an encoder plans a tile. Costs are integers, so that every device makes the same choices.
#pragma once

#include <cmath>

#include "codecs/array/tile.h"

namespace tare::array {

/// Which values are kept bit for bit: NaNs, magnitudes from `ceiling` on, and `fill`.
struct Specials {
  double ceiling;
  double fill;  ///< NaN for none.

  [[nodiscard]] TARE_HOST_DEVICE bool has_fill() const { return !std::isnan(fill); }

  template <class T>
  [[nodiscard]] TARE_HOST_DEVICE bool has(T value) const {
    return !((value < 0 ? -value : value) < static_cast<T>(ceiling)) ||
           value == static_cast<T>(fill);
  }
};

/// Of the ordinary values. `low` is above `high` if there are none.
struct Range {
  double low = HUGE_VAL;
  double high = -HUGE_VAL;

  [[nodiscard]] TARE_HOST_DEVICE bool is_empty() const { return low > high; }
  [[nodiscard]] TARE_HOST_DEVICE Range with(const Range& other) const {
    return {other.low < low ? other.low : low, other.high > high ? other.high : high};
  }
  [[nodiscard]] TARE_HOST_DEVICE double magnitude() const {
    return is_empty() ? 0 : -low > high ? -low : high;
  }
};

/// What a whole array is coded for.
struct Goal {
  double bound;
  int rungs;
  Specials specials;
};

/// Every error is below its bound by at least this share, so a reader may take a bound that a user
/// has rounded differently for the same one.
constexpr double kBoundSlack = 0x1p-17;

/// Sets the centre, the radius and the layers, or else `is_exact`.
template <class T>
TARE_HOST_DEVICE void plan_layers(TilePlan& plan, Range range, const Goal& goal) {
  if (range.is_empty()) range = {0, 0};
  // Restoring a value rounds it once. Finding its symbol takes four roundings of up to 20 half
  // steps, and the symbol fits a nibble only while a half step is well above all of those.
  const double bound = goal.bound < Limits<T>::kLargest ? goal.bound : Limits<T>::kLargest;
  const double rounding = Limits<T>::kRounding * (range.magnitude() + bound);
  const double finest = bound * (1 - 4 * kBoundSlack) - rounding;
  plan.is_exact = range.magnitude() > Limits<T>::kLargest / 2 || finest < Limits<T>::kSmallest ||
                  finest < 4 * rounding;
  if (plan.is_exact) return;
  // Adding zero drops the sign of a zero, on which the order of a search for the range could tell.
  const auto low = static_cast<T>(range.low);
  const auto high = static_cast<T>(range.high);
  const T centre = (low + high) / 2 + 0;
  const T radius = (high - centre > centre - low ? high - centre : centre - low) + 0;
  plan.centre = centre;
  plan.radius = radius;
  plan.finest = static_cast<T>(finest);
  plan.layers = count_layers(radius, static_cast<T>(finest));
  plan.is_exact = plan.layers > goal.rungs;
}

/// A field that rests at an end of its range and leaves it steeply, as sea ice does at zero, is
/// smaller with that value among its specials. `tile` has no NaNs in place of those yet.
template <class T>
TARE_HOST_DEVICE Specials with_plateau(Specials specials, const T* tile, int count, Range range,
                                       const TilePlan& plan) {
  constexpr int kFirstSamples = 32;
  constexpr int kSamples = 1024;
  if (specials.has_fill() || plan.layers == 0 || count < kSamples) return specials;
  const auto place = [&](uint32_t sample) {
    return uint64_t{0x9e3779b9 * sample} * (count - 1) >> 32;
  };
  for (int end = 0; end < 2; ++end) {
    const auto level = static_cast<T>(end == 0 ? range.low : range.high);
    int resting = 0;
    for (int i = 0; i < kFirstSamples; ++i) resting += tile[place(i)] == level ? 1 : 0;
    if (resting < kFirstSamples / 8) continue;
    int steepness = 0;
    for (int i = 0; i < kSamples; ++i) {
      const T* pair = tile + place(i);
      if ((pair[0] == level) == (pair[1] == level)) continue;
      steepness += std::fabs(pair[0] - pair[1]) > static_cast<T>(plan.radius) / 32 ? 1 : -1;
    }
    if (steepness > 0) return {specials.ceiling, level};
  }
  return specials;
}

/// About 2^23 times the binary logarithm, plus a constant.
template <class T>
TARE_HOST_DEVICE int64_t logarithm(T positive) {
  return static_cast<int64_t>(bit_cast<BitsOf<T>>(positive) >> (sizeof(T) == 4 ? 0 : 29));
}

/// The mean logarithm of a pass's errors, under its best spline.
struct PassCost {
  int64_t cost;
  Spline spline;
};

/// Samples the pass along `axis` whose spacing is 2^level. `tile` has NaNs in its holes.
template <class T>
TARE_HOST_DEVICE PassCost sample_pass(const T* tile, const TileShape& shape, const TilePlan& plan,
                                      int axis, int level) {
  // Roberts' sequence spreads the samples evenly, and over the same places for every axis.
  constexpr PerAxis<uint32_t> kTurns = {0xdb4f0b91, 0xbbe05633, 0xa0f2ec75, 0x89e18285};
  constexpr int kMostSamples = 256;
  constexpr int kFewestSamples = 32;
  const int most = shape.volume() / 8 < kMostSamples ? shape.volume() / 8 : kMostSamples;
  const int samples = most >> level > kFewestSamples ? most >> level : kFewestSamples;
  const int length = ceil_div(shape[axis], 1 << level);
  const int stride = shape.volume(axis + 1) << level;
  const auto floor = static_cast<T>(std::fmin(2 * plan.finest, plan.radius / 32));
  int64_t sums[kSplines] = {};
  int counted = 0;
  for (int sample = 1; sample <= samples; ++sample) {
    int index = 0;
    int at = 0;
    TARE_UNROLL
    for (int i = 0; i < kAxes; ++i) {
      const uint64_t share = kTurns[i] * static_cast<uint32_t>(sample);
      const auto place = static_cast<int>(share * (i == axis ? length / 2 : shape[i]) >> 32);
      if (i == axis) at = 2 * place + 1;
      index = index * shape[i] + (i == axis ? at << level : place);
    }
    T errors[kSplines];
    TARE_UNROLL
    for (int spline = 0; spline < kSplines; ++spline) {
      const auto stencil = Stencil<T>::of(static_cast<Spline>(spline), at, length);
      errors[spline] = std::fabs(tile[index] - stencil.predict(tile + index, stride));
    }
    if (!(errors[kSplines - 1] >= 0)) continue;  // It reads every point that the others do.
    for (int spline = 0; spline < kSplines; ++spline) {
      sums[spline] += logarithm(errors[spline] + floor);
    }
    ++counted;
  }
  if (counted == 0) return {logarithm(static_cast<T>(plan.radius)), Spline::kLinear};
  PassCost best = {sums[0], Spline::kLinear};
  for (int spline = 1; spline < kSplines; ++spline) {
    if (sums[spline] < best.cost) best = {sums[spline], static_cast<Spline>(spline)};
  }
  return {best.cost / counted, best.spline};
}

using PassCosts = PassCost[kAxes][kMaxPasses];  ///< By axis and level.

/// The last pass has half of the points, so it takes the smoothest axis, and so on backwards. A
/// rough axis, such as time often is, is thus interpolated first, while there are few points.
template <class T>
TARE_HOST_DEVICE void plan_passes(TilePlan& plan, const TileShape& shape, const PassCosts& costs) {
  const int passes = count_passes(shape);
  TileShape levels = {};
  int64_t typical_error = 0;
  for (int pass = passes - 1; pass >= 0; --pass) {
    int best = -1;
    for (int axis = 0; axis < kAxes; ++axis) {
      if (1 << levels[axis] >= shape[axis]) continue;
      if (best < 0 || costs[axis][levels[axis]].cost < costs[best][levels[best]].cost) best = axis;
    }
    const PassCost chosen = costs[best][levels[best]++];
    plan.axes[pass] = static_cast<uint8_t>(best);
    plan.splines[pass] = chosen.spline;
    if (pass == passes - 1) typical_error = chosen.cost;
  }
  // Tightening pays in a layer most of whose error is that of its own coarse points.
  constexpr int kOnset = 7;
  constexpr int kSlope = 2;
  constexpr int kMost = 24;
  static_assert(kMost <= kMaxTightening);
  const double magnitude = std::fabs(plan.centre) + plan.radius;
  auto half_step = static_cast<T>(plan.finest);
  for (int layer = plan.layers - 1; layer >= 0; --layer, half_step *= kRungRatio) {
    const int64_t quarter_octaves = (logarithm(half_step) - typical_error) >> 21;
    const int64_t wanted = kSlope * (quarter_octaves + kOnset);
    const bool has_room = half_step > 32 * Limits<T>::kRounding * magnitude;
    plan.tightening[layer] = has_room && wanted > 0 ? (wanted < kMost ? wanted : kMost) : 0;
  }
}

}  // namespace tare::array
