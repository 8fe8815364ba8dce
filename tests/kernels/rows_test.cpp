#include <cmath>

#include "kernels/harness.h"

namespace tare {
namespace {

using RowKernels = OnTarget;

TEST_P(RowKernels, ActivationsHoldFromTinyToHuge) {
  std::vector<float> values;
  for (int step = 0; step < 44; ++step) {
    const float size = 1e-6F * std::pow(1.7F, static_cast<float>(step));
    values.insert(values.end(), {size, -size});
  }
  const int width = static_cast<int>(values.size());
  const DeviceRows a(device(), DType::kF32, values, width);
  const DeviceRows out(device(), DType::kF32, 1, width);
  for (const Activation activation :
       {Activation::kSilu, Activation::kGeluTanh, Activation::kTanh}) {
    kernels::elementwise(device(), {*a, *out, 0.5F, activation});
    const std::vector<float> found = out.download();
    for (int i = 0; i < width; ++i) {
      const double expected = activated(activation, values[i] / 2);
      EXPECT_NEAR(found[i], expected, 1e-5 * std::abs(expected) + 1e-12) << values[i];
    }
  }
}

TEST_P(RowKernels, ActivationsKeepNaN) {
  const DeviceRows a(device(), DType::kF32, std::array{NAN}, 1);
  const DeviceRows out(device(), DType::kF32, 1, 1);
  for (const Activation activation :
       {Activation::kSilu, Activation::kGeluTanh, Activation::kTanh}) {
    kernels::elementwise(device(), {*a, *out, 1, activation});
    EXPECT_TRUE(std::isnan(out.download()[0]));
  }
}

TEST_P(RowKernels, PickedRowsCombineWithOthers) {
  const DeviceRows a(device(), DType::kF32, std::array{1.F, 2.F, 3.F, 4.F, 5.F, 6.F}, 2);
  const DeviceRows b(device(), DType::kF32, std::array{10.F, 20.F, 30.F, 40.F}, 2);
  const DeviceRows out(device(), DType::kF32, 2, 2);
  ElementwiseCall call{*a,
                       *out,
                       1,
                       Activation::kNone,
                       ElementwiseCall::Combine::kAdd,
                       *b,
                       on_device(std::vector{2, 0})};
  kernels::elementwise(device(), call);
  EXPECT_EQ(out.download(), (std::vector{15.F, 26.F, 31.F, 42.F}));
  call.combine = ElementwiseCall::Combine::kMultiply;
  call.b.stride = 0;
  kernels::elementwise(device(), call);
  EXPECT_EQ(out.download(), (std::vector{50.F, 120.F, 10.F, 40.F}));
}

TEST_P(RowKernels, NormsHoldForGroupsOfAnySize) {
  for (const int size : {1, 7, 64, 255, 256, 257, 4096, 5001}) {
    SCOPED_TRACE(size);
    const std::vector<float> values = random_values("x", 2, 3 * size);
    const std::vector<float> weights = random_values("weights", 1, size);
    const std::vector<double> expected = rms_normalised(values, weights, 0.25);
    const DeviceRows x(device(), DType::kF32, values, 3 * size);
    const DeviceRows out(device(), DType::kF32, 2, 3 * size);
    kernels::norm_rope(device(),
                       std::array{NormRopeCall{*x, size, on_device(weights), 0.25F, {}, {}, *out}});
    EXPECT_TRUE(is_close(out.download(), expected, 1e-5));
  }
}

TEST_P(RowKernels, HeadsTurnByPositionTimesFrequency) {
  for (const int half : {1, 5, 32, 128}) {
    std::vector<float> frequencies(half);
    for (int i = 0; i < half; ++i) frequencies[i] = std::pow(0.9F, static_cast<float>(i));
    const std::vector<TokenPosition> places = {{nullptr, 0}, {nullptr, 3}, {nullptr, 131071}};
    const int width = 5 * 2 * half;
    const std::vector<float> values = random_values("x", 3, width);
    const std::vector<double> expected = rope_rotated(values, places, frequencies, 1.5);
    const DeviceRows x(device(), DType::kF32, values, width);
    const DeviceRows turns(device(), DType::kF32, 3, 2 * half);
    const DeviceRows out(device(), DType::kF32, 3, width);
    kernels::rope_table(device(), {on_device(places), on_device(frequencies), {1.5F}, *turns});
    kernels::norm_rope(device(),
                       std::array{NormRopeCall{*x, 2 * half, nullptr, 0, *turns, {}, *out}});
    EXPECT_TRUE(is_close(out.download(), expected, 1e-6));
  }
}

INSTANTIATE_TEST_SUITE_P(, RowKernels, testing::ValuesIn(all_targets()), name_of_target);

}  // namespace
}  // namespace tare
