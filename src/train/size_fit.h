// A cost, in bytes or seconds, as a function of a batch's size.
#pragma once

#include <array>

#include "tare/planners.h"

namespace tare::train {

/// Least squares of the relative errors, with no term negative and older samples fading. Where the
/// samples cannot tell terms apart, the cost is taken to grow with the tokens.
class SizeFit {
 public:
  void add(BatchSize size, double cost);
  [[nodiscard]] double at(BatchSize size) const;

 private:
  static constexpr int kTerms = 3;
  using Terms = std::array<double, kTerms>;

  static Terms terms_of(BatchSize size);
  /// The best factors of the terms whose bits are set, unless they are negative or not unique.
  [[nodiscard]] std::optional<Terms> solve(int used) const;

  std::array<Terms, kTerms> products_{};  // The normal equations.
  Terms sums_{};
  double weight_ = 0;
  Terms factors_{};
};

}  // namespace tare::train
