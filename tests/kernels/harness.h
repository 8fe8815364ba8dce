// The conformance suite's fixture: every test runs on each SIMD target, and on the GPU or its twin.
#pragma once

#include <gtest/gtest.h>

#include <span>
#include <string>
#include <vector>

#include "kernels/device_rows.h"

namespace tare {

struct Target {
  std::string name;
  int64_t simd = 0;  ///< Highway's bit for it, or zero for the GPU.
};

std::vector<Target> all_targets();

inline std::string name_of_target(const testing::TestParamInfo<Target>& info) {
  return info.param.name;
}

inline void PrintTo(const Target& target, std::ostream* out) {  // NOLINT: GoogleTest's name
  *out << target.name;
}

class OnTarget : public testing::TestWithParam<Target> {
 protected:
  void SetUp() override;
  void TearDown() override;

  Backend& backend() { return *backend_; }
  static bool on_gpu() { return GetParam().simd == 0; }

  /// A copy on the device that lasts until the test ends.
  template <class T>
  T* on_device(const std::vector<T>& values) {
    kept_.push_back(backend().allocate(static_cast<int64_t>(std::span(values).size_bytes())));
    backend().upload(kept_.back().as(), std::as_bytes(std::span(values)));
    return kept_.back().as<T>();
  }

  /// Fills in the call's x and out, and returns the latter.
  std::vector<float> multiply(const PackedMatrix& matrix, std::span<const float> x,
                              MatmulCall call = {});

 private:
  std::unique_ptr<Backend> backend_;
  std::vector<Buffer> kept_;
};

/// Normal values that `dtype` holds exactly, seeded by `name`.
std::vector<float> random_values(const std::string& name, int rows, int columns,
                                 DType dtype = DType::kF32);

/// Whether each value is within `tolerance` of the expected one, relative to the largest of those.
testing::AssertionResult is_close(std::span<const float> found, std::span<const double> expected,
                                  double tolerance);

/// x * weights^T, in double precision.
std::vector<double> product_of(std::span<const float> weights, std::span<const float> x,
                               int columns);

/// The textbook's activation functions.
double activated(Activation activation, double x);

}  // namespace tare
