#include "check/reference.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "core/random_tensor.h"
#include "kernels/sampling/sampler.h"

namespace tare {

std::vector<float> random_values(const std::string& name, int rows, int columns, DType dtype) {
  return read_floats(random_tensor({name, dtype, {rows, columns}, 0, 1}));
}

std::vector<float> rounded_to(DType dtype, std::vector<float> values) {
  with_type(dtype, [&]<class T>(T) {
    for (float& value : values) value = widen(narrow<T>(value));
  });
  return values;
}

std::string first_mismatch(std::span<const float> found, std::span<const double> expected,
                           double tolerance) {
  if (found.size() != expected.size() || found.empty()) {
    return fmt::format("{} values for {}", found.size(), expected.size());
  }
  double largest = 0;
  for (const double value : expected) largest = std::max(largest, std::abs(value));
  for (size_t i = 0; i < found.size(); ++i) {
    if (std::abs(found[i] - expected[i]) <= tolerance * largest) continue;
    return fmt::format("value {} is {:.9g}, not {:.9g}", i, found[i], expected[i]);
  }
  return {};
}

std::vector<double> product_of(std::span<const float> weights, std::span<const float> x,
                               int columns) {
  std::vector<double> sums;
  for (size_t token = 0; token < x.size(); token += columns) {
    for (size_t row = 0; row < weights.size(); row += columns) {
      sums.push_back(std::inner_product(&x[token], &x[token] + columns, &weights[row], 0.0));
    }
  }
  return sums;
}

double activated(Activation activation, double x) {
  switch (activation) {
    case Activation::kSilu:
      return x / (1 + std::exp(-x));
    case Activation::kGeluTanh:
      return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
    case Activation::kTanh:
      return std::tanh(x);
    case Activation::kRelu:
      return std::max(x, 0.0);
    case Activation::kSigmoid:
      return 1 / (1 + std::exp(-x));
    case Activation::kGelu:
      return x / 2 * (1 + std::erf(x / std::numbers::sqrt2));
    case Activation::kNone:
      break;
  }
  return x;
}

std::vector<double> rms_normalised(std::span<const float> values, std::span<const float> weights,
                                   double epsilon) {
  const int size = static_cast<int>(weights.size());
  std::vector<double> out;
  for (const float* group = values.data(); out.size() < values.size(); group += size) {
    const double mean = std::inner_product(group, group + size, group, 0.0) / size;
    for (int i = 0; i < size; ++i) out.push_back(group[i] * weights[i] / std::sqrt(mean + epsilon));
  }
  return out;
}

std::vector<double> rope_rotated(std::span<const float> values,
                                 std::span<const TokenPosition> places,
                                 std::span<const float> frequencies, double amplitude) {
  const size_t half = frequencies.size();
  const size_t width = values.size() / places.size();
  std::vector<double> out(values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    if (i / half % 2 == 1) continue;
    const int position = places[i / width].position;
    const double angle = static_cast<float>(position) * frequencies[i % half];
    out[i] = amplitude * (values[i] * std::cos(angle) - values[i + half] * std::sin(angle));
    out[i + half] = amplitude * (values[i + half] * std::cos(angle) + values[i] * std::sin(angle));
  }
  return out;
}

std::vector<int> likeliest_first(std::span<const float> scores) {
  std::vector<int> order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int index) { return scores[index]; });
  return order;
}

double log_mass_of(std::span<const float> logits) {
  double total = 0;
  for (const float logit : logits) total += std::exp(double{logit});
  return std::log(total);
}

std::vector<double> top_k_routes(std::span<const float> scores, int chosen, bool normalises,
                                 std::span<const float> scales) {
  const std::vector<int> order = likeliest_first(scores);
  double total = 0;
  for (const int expert : std::span(order).first(normalises ? chosen : order.size())) {
    total += std::exp(scores[expert]);
  }
  std::vector<double> routes(order.begin(), order.begin() + chosen);
  for (const int expert : std::span(order).first(chosen)) {
    routes.push_back(std::exp(scores[expert]) / total * scales[expert]);
  }
  return routes;
}

int sampled_by_sorting(std::span<const float> logits, const SamplingParams& params) {
  std::vector<int> order = likeliest_first(logits);
  if (params.temperature == 0) return order[0];
  if (params.top_k > 0) order.resize(std::min<size_t>(params.top_k, order.size()));
  const auto weight = [&](int token) {
    return std::exp((double{logits[token]} - logits[order[0]]) / params.temperature);
  };
  double total = 0;
  for (const int token : order) total += weight(token);
  double before = 0;
  std::pair<double, int> best{INFINITY, -1};
  for (const int token : order) {
    if (before > 0 && (before >= params.top_p * total || weight(token) < params.min_p)) break;
    before += weight(token);
    best =
        std::min(best, {-std::log1p(-double{uniform_noise(params, token)}) / weight(token), token});
  }
  return best.second;
}

}  // namespace tare
