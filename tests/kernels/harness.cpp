#include "kernels/harness.h"

#include <hwy/targets.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "core/random_tensor.h"

namespace tare {

std::vector<Target> all_targets() {
  std::vector<Target> targets;
  for (const int64_t simd : {HWY_AVX3, HWY_AVX2, HWY_SSSE3, HWY_NEON}) {
    if ((hwy::SupportedTargets() & simd) != 0) targets.push_back({hwy::TargetName(simd), simd});
  }
  targets.push_back({"Cuda"});
  return targets;
}

void OnTarget::SetUp() {
  hwy::SetSupportedTargetsForTest(GetParam().simd);
  try {
    backend_ = open_backend({on_gpu() ? Device::kCuda : Device::kCpu, 3}).backend;
  } catch (const Error& why) {
    if (!on_gpu()) throw;
    GTEST_SKIP() << why.what();
  }
}

void OnTarget::TearDown() { hwy::SetSupportedTargetsForTest(0); }

std::vector<float> OnTarget::multiply(const PackedMatrix& matrix, std::span<const float> x,
                                      MatmulCall call) {
  const PackedMatrix::Info info = matrix.info();
  const DeviceRows operand(backend(), backend().operand_type(info.dtype), x, info.columns);
  const DeviceRows out(backend(), DType::kF32, operand->count,
                       call.gate == Activation::kNone ? info.rows : info.rows / 2);
  call.x = *operand;
  call.out = *out;
  matrix.multiply(call);
  return out.download();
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

std::vector<float> random_values(const std::string& name, int rows, int columns, DType dtype) {
  return read_floats(random_tensor({name, dtype, {rows, columns}, 0, 1}));
}

testing::AssertionResult is_close(std::span<const float> found, std::span<const double> expected,
                                  double tolerance) {
  if (found.size() != expected.size() || found.empty()) {
    return testing::AssertionFailure() << found.size() << " values for " << expected.size();
  }
  double largest = 0;
  for (const double value : expected) largest = std::max(largest, std::abs(value));
  for (size_t i = 0; i < found.size(); ++i) {
    if (std::abs(found[i] - expected[i]) <= tolerance * largest) continue;
    return testing::AssertionFailure()
           << "value " << i << " is " << found[i] << ", not " << expected[i];
  }
  return testing::AssertionSuccess();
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
    case Activation::kNone:
      break;
  }
  return x;
}

}  // namespace tare
