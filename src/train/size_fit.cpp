#include "train/size_fit.h"

#include <numeric>

namespace tare::train {

SizeFit::Terms SizeFit::terms_of(BatchSize size) {
  const auto tokens = static_cast<double>(size.tokens);
  return {tokens, 1, tokens * static_cast<double>(size.length)};
}

void SizeFit::add(BatchSize size, double cost) {
  constexpr double kFading = 0.98;
  if (!(cost > 0)) return;
  const Terms terms = terms_of(size);
  for (int i = 0; i < kTerms; ++i) {
    sums_[i] = kFading * sums_[i] + terms[i] / cost;
    for (int j = 0; j < kTerms; ++j) {
      products_[i][j] = kFading * products_[i][j] + terms[i] / cost * terms[j] / cost;
    }
  }
  weight_ = kFading * weight_ + 1;

  // A further term must halve the error, so that noise does not choose it.
  double least = 4 * weight_;
  for (const int used : {0b001, 0b010, 0b100, 0b011, 0b101, 0b110, 0b111}) {
    const std::optional<Terms> factors = solve(used);
    if (!factors) continue;
    const double error =
        weight_ - std::inner_product(sums_.begin(), sums_.end(), factors->begin(), 0.0);
    if (error + 1e-9 * weight_ < least / 2) {
      least = error;
      factors_ = *factors;
    }
  }
}

std::optional<SizeFit::Terms> SizeFit::solve(int used) const {
  std::array<Terms, kTerms> rows = products_;
  Terms factors = sums_;
  const auto is_used = [used](int term) { return (used >> term & 1) != 0; };
  for (int pivot = 0; pivot < kTerms; ++pivot) {
    if (!is_used(pivot)) continue;
    if (rows[pivot][pivot] <= 1e-9 * products_[pivot][pivot]) return std::nullopt;
    for (int row = 0; row < kTerms; ++row) {
      if (row == pivot) continue;
      const double ratio = rows[row][pivot] / rows[pivot][pivot];
      for (int i = 0; i < kTerms; ++i) rows[row][i] -= ratio * rows[pivot][i];
      factors[row] -= ratio * factors[pivot];
    }
  }
  for (int term = 0; term < kTerms; ++term) {
    factors[term] = is_used(term) ? factors[term] / rows[term][term] : 0;
    if (factors[term] < 0) return std::nullopt;
  }
  return factors;
}

double SizeFit::at(BatchSize size) const {
  const Terms terms = terms_of(size);
  return std::inner_product(terms.begin(), terms.end(), factors_.begin(), 0.0);
}

}  // namespace tare::train
