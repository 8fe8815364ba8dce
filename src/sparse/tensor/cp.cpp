// CP by alternating least squares: of a tensor, of one added to a model, and of known entries
// alone.
#include <Eigen/Eigenvalues>
#include <cfloat>
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "sparse/tensor/factors.h"

namespace tare {
namespace {

using csr::Dense;
using csr::Factors;
using Eigen::ArrayXd;

/// Throws unless its factors fit its weights.
std::vector<int> shape_of(const CpModel& model) {
  const size_t rank = model.weights.size();
  std::vector<int> shape;
  for (const std::vector<double>& factor : model.factors) {
    if (rank == 0 || factor.size() % rank != 0 || factor.size() / rank > csr::kMostEntries) {
      fail("a factor of {} values does not fit {} weights", factor.size(), rank);
    }
    shape.push_back(static_cast<int>(factor.size() / rank));
  }
  if (shape.empty()) fail("the model has no factors");
  return shape;
}

/// The weights go into the first factor. If `may_grow`, rows that the model lacks are zeros.
void start_from(Factors& factors, const CpModel& model, bool may_grow) {
  const std::vector<int> shape = shape_of(model);
  if (std::ssize(shape) != factors.modes() || std::ssize(model.weights) != factors.rank()) {
    fail("the model has {} modes and rank {}; expected {} and {}", shape.size(),
         model.weights.size(), factors.modes(), factors.rank());
  }
  for (int mode = 0; mode < factors.modes(); ++mode) {
    if (shape[mode] > factors.size(mode) || (shape[mode] < factors.size(mode) && !may_grow)) {
      fail("mode {} has size {} in the model, but {} in the tensor", mode, shape[mode],
           factors.size(mode));
    }
    auto* values = const_cast<double*>(
        model.factors[mode].data());  // NOLINT(cppcoreguidelines-pro-type-const-cast)
    Dense factor = factors.padded(mode, {values, DType::kF64, shape[mode], factors.rank()});
    for (int r = 0; mode == 0 && r < factors.rank(); ++r) factor.col(r) *= model.weights[r];
    if (!factor.allFinite()) fail("the model's factor of mode {} is not finite", mode);
    factors.set(mode, std::move(factor));
  }
}

/// Random factors are uniform from 0 to 1.
void start(Factors& factors, const CpOptions& options) {
  if (options.start) return start_from(factors, *options.start, false);
  uint64_t counter = mix_bits(options.seed);
  for (int mode = 0; mode < factors.modes(); ++mode) {
    Dense factor = Dense::Zero(factors.size(mode), factors.width());
    for (int row = 0; row < factor.rows(); ++row) {
      for (int r = 0; r < factors.rank(); ++r) {
        factor(row, r) = static_cast<double>(mix_bits(counter++) >> 11) * 0x1p-53;
      }
    }
    factors.set(mode, std::move(factor));
  }
}

/// Calls sweep(iteration), which returns the fit, until that settles, but at least `fewest` times.
template <class Sweep>
CpModel iterate(const Factors& factors, const CpOptions& options, int fewest, const Sweep& sweep) {
  if (options.max_iterations < 1 || !(options.tolerance >= 0) ||
      !(options.regularization > 0 && options.regularization < INFINITY)) {
    fail(
        "max_iterations, tolerance and regularization are {}, {} and {}; expected at least 1, at "
        "least 0, and above 0",
        options.max_iterations, options.tolerance, options.regularization);
  }
  CpModel model;
  for (bool is_settled = false; !is_settled && model.iterations < options.max_iterations;) {
    if (options.on_progress) options.on_progress(model.iterations, options.max_iterations);
    const double before = std::exchange(model.fit, sweep(model.iterations++));
    if (!std::isfinite(model.fit))
      fail("the values are too large for their squares to be added up");
    is_settled = model.iterations >= fewest && std::abs(model.fit - before) < options.tolerance;
  }

  const int rank = factors.rank();
  std::vector<ArrayXd> norms;
  ArrayXd weights = ArrayXd::Ones(factors.width());
  for (int mode = 0; mode < factors.modes(); ++mode)
    weights *= norms.emplace_back(factors[mode].colwise().norm());
  std::vector<int> order(rank);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int r) { return weights[r]; });
  for (const int r : order) model.weights.push_back(weights[r]);
  for (int mode = 0; mode < factors.modes(); ++mode) {
    std::vector<double>& factor = model.factors.emplace_back();
    factor.reserve(int64_t{factors.size(mode)} * rank);
    for (int row = 0; row < factors.size(mode); ++row) {
      for (const int r : order)
        factor.push_back(norms[mode][r] > 0 ? factors[mode](row, r) / norms[mode][r] : 0);
    }
  }
  return model;
}

double fit_of(double squared_error, double squares) {
  return squares == 0 ? 1 : 1 - std::sqrt(std::abs(squared_error) / squares);
}

/// Of a symmetric matrix, which is singular if the rank exceeds what the other modes can span.
Dense pseudo_inverse(const Dense& gram) {
  const Eigen::SelfAdjointEigenSolver<Eigen::MatrixXd> solver(gram);
  const ArrayXd values = solver.eigenvalues();
  const double noise = values.maxCoeff() * static_cast<double>(gram.rows()) * DBL_EPSILON;
  const Dense vectors = solver.eigenvectors();
  const Dense scaled = vectors * (values > noise).select(values.inverse(), 0).matrix().asDiagonal();
  return scaled.lazyProduct(vectors.transpose());
}

/// The elementwise product of all but one.
Dense product_without(const std::vector<Dense>& matrices, int left_out) {
  Dense product = Dense::Ones(matrices[0].rows(), matrices[0].cols());
  for (int mode = 0; mode < std::ssize(matrices); ++mode) {
    if (mode != left_out) product.array() *= matrices[mode].array();
  }
  return product;
}

/// Fits the sum of the tensor and, if there is one, of the model that the factors begin as.
class LeastSquares {
 public:
  LeastSquares(Factors& factors, double squares, bool has_earlier)
      : factors_(factors), squares_(squares) {
    factors.sum_over_ranks({&squares_, 1});
    for (int mode = 0; mode < factors.modes(); ++mode) {
      grams_.push_back(factors.inner_product(factors[mode], factors[mode]));
      if (has_earlier) earlier_.push_back(factors[mode]);
    }
    if (!has_earlier) return;
    overlaps_ = grams_;
    squares_ +=
        2 * factors.mttkrp(0).cwiseProduct(factors[0]).sum() + product_without(grams_, -1).sum();
  }

  /// Replaces one factor, and returns the fit.
  double solve(int mode) {
    Dense target = factors_.mttkrp(mode);
    if (!earlier_.empty())
      target += factors_.product(earlier_[mode], product_without(overlaps_, mode));
    // Columns of very different sizes would look singular.
    const Dense others = product_without(grams_, mode);
    const Eigen::VectorXd scales =
        (others.diagonal().array() > 0).select(others.diagonal().array().rsqrt(), 0);
    const Dense outer = scales.lazyProduct(scales.transpose());
    Dense factor =
        factors_.product(target, pseudo_inverse(others.cwiseProduct(outer)).cwiseProduct(outer));
    const double agreement = target.cwiseProduct(factor).sum();
    grams_[mode] = factors_.inner_product(factor, factor);
    if (!earlier_.empty()) overlaps_[mode] = factors_.inner_product(earlier_[mode], factor);
    factors_.set(mode, std::move(factor));
    return fit_of(squares_ - 2 * agreement + others.cwiseProduct(grams_[mode]).sum(), squares_);
  }

  CpModel run(const CpOptions& options) {
    return iterate(factors_, options, 2, [&](int) {
      for (int mode = 0; mode + 1 < factors_.modes(); ++mode) solve(mode);
      return solve(factors_.modes() - 1);
    });
  }

 private:
  Factors& factors_;
  double squares_;
  std::vector<Dense> grams_;
  std::vector<Dense> earlier_;
  std::vector<Dense> overlaps_;  ///< Of each earlier factor with the present one.
};

ArrayXd row_dots(const Dense& a, const Dense& b) { return a.cwiseProduct(b).rowwise().sum(); }

/// Improves a factor by conjugate gradients on each row's normal equations, which are never formed.
/// Returns the squared error at the known entries, less the squares of their values.
double refine(Factors& factors, int mode, double penalty) {
  constexpr int kMostSteps = 8;
  constexpr double kEnoughProgress = 1e-3;
  const auto apply = [&](const Dense& x) -> Dense {
    return factors.mttkrp_of_model(mode, x) + penalty * x;
  };
  const auto quotients = [](const ArrayXd& a, const ArrayXd& b) -> Eigen::VectorXd {
    return (b > 0).select(a / b, 0);
  };
  const Dense target = factors.mttkrp(mode);
  Dense x = factors[mode];
  Dense residual = target - apply(x);
  Dense direction = residual;
  ArrayXd squares = row_dots(residual, residual);
  const double goal = kEnoughProgress * squares.sum();
  for (int step = 0; step < kMostSteps && squares.sum() > goal; ++step) {
    const Dense image = apply(direction);
    const Eigen::VectorXd lengths = quotients(squares, row_dots(direction, image));
    x += lengths.asDiagonal() * direction;
    residual -= lengths.asDiagonal() * image;
    const ArrayXd before = std::exchange(squares, row_dots(residual, residual));
    direction = residual + quotients(squares, before).asDiagonal() * direction;
  }
  const double error = -x.cwiseProduct(target + residual).sum() - penalty * x.squaredNorm();
  factors.set(mode, std::move(x));
  return error;
}

}  // namespace

CpModel SparseTensor::decompose(const CpOptions& options) const {
  Factors factors(*state_, options.start ? std::ssize(options.start->weights) : options.rank,
                  options.ranks);
  start(factors, options);
  return LeastSquares(factors, state_->squares, false).run(options);
}

CpModel SparseTensor::update(const CpModel& earlier, const CpOptions& options) const {
  Factors factors(*state_, std::ssize(earlier.weights), options.ranks);
  start_from(factors, earlier, true);
  LeastSquares least_squares(factors, state_->squares, true);
  const std::vector<int> shape = shape_of(earlier);
  for (int mode = 0; mode < factors.modes(); ++mode) {
    if (shape[mode] < factors.size(mode)) least_squares.solve(mode);
  }
  return least_squares.run(options);
}

CpModel SparseTensor::complete(const CpOptions& options) const {
  // From random factors, a penalty that begins high and falls avoids most poor minima.
  constexpr int kCoolingIterations = 20;
  Factors factors(*state_, options.start ? std::ssize(options.start->weights) : options.rank,
                  options.ranks);
  start(factors, options);
  std::array<double, 2> totals = {state_->squares, static_cast<double>(state_->entries)};
  factors.sum_over_ranks(totals);
  const double squares = totals[0];
  const double modes = factors.modes();
  const double unit = squares > 0 ? std::pow(squares / totals[1], 0.5 / modes) : 1;  // Of a factor.
  const int cooling = options.start ? 0 : std::min(kCoolingIterations, options.max_iterations / 2);
  // The penalty is least if each column has the same norm in every factor.
  ArrayXd norms = ArrayXd::Ones(factors.width());
  for (int mode = 0; mode < factors.modes(); ++mode)
    norms *= factors[mode].colwise().norm().array().pow(1 / modes);
  for (int mode = 0; mode < factors.modes(); ++mode) {
    const ArrayXd own = factors[mode].colwise().norm();
    const Eigen::VectorXd scales = options.start ? ArrayXd((own > 0).select(norms / own, 0))
                                                 : ArrayXd::Constant(own.size(), unit);
    factors.set(mode, factors[mode] * scales.asDiagonal());
  }
  return iterate(factors, options, cooling + 2, [&](int iteration) {
    const double heat = iteration < cooling ? 1 - static_cast<double>(iteration) / cooling : 0;
    const double penalty =
        std::max(options.regularization, std::pow(options.regularization, 1 - heat));
    double error = 0;
    for (int mode = 0; mode < factors.modes(); ++mode)
      error = refine(factors, mode, penalty * std::pow(unit, 2 * modes - 2));
    return fit_of(squares + error, squares);
  });
}

std::vector<double> CpModel::predict(const View<1>& indices) const {
  const std::vector<csr::Indices> of_mode = csr::checked_coordinates(shape_of(*this), indices);
  std::vector<double> values(of_mode[0].size());
  std::vector<double> terms;
  for (size_t entry = 0; entry < values.size(); ++entry) {
    terms = weights;
    for (size_t mode = 0; mode < factors.size(); ++mode) {
      const double* row = &factors[mode][of_mode[mode][entry] * terms.size()];
      for (size_t r = 0; r < terms.size(); ++r) terms[r] *= row[r];
    }
    values[entry] = std::reduce(terms.begin(), terms.end());
  }
  return values;
}

}  // namespace tare
