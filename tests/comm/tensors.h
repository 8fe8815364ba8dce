// Tensors on the device under test, made from floats and read back as floats.
#pragma once

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include "comm/codecs/kernels.h"
#include "kernels/harness.h"

namespace tare::comm {

inline float rounded(DType dtype, float value) {
  return with_type(dtype, [&]<class T>(T) { return widen(narrow<T>(value)); });
}

inline std::vector<float> normal_values(int seed, int64_t count, DType dtype) {
  if (count == 0) return {};
  return random_values(std::to_string(seed), 1, static_cast<int>(count), dtype);
}

class TestTensor {
 public:
  /// The values begin `offset` elements into their memory.
  TestTensor(Kernels& kernels, DType dtype, int64_t count, int offset = 0)
      : kernels_(kernels),
        memory_(kernels.allocate((count + offset + 1) * bits_of(dtype) / 8, false)),
        values_{memory_.as() + offset * bits_of(dtype) / 8, dtype, count} {}

  TestTensor(Kernels& kernels, DType dtype, const std::vector<float>& floats, int offset = 0)
      : TestTensor(kernels, dtype, std::ssize(floats), offset) {
    with_type(dtype, [&]<class T>(T) {
      std::vector<T> narrowed(floats.size());
      std::ranges::transform(floats, narrowed.begin(), narrow<T>);
      write(narrowed);
    });
  }

  const Values& operator*() const { return values_; }
  const Values* operator->() const { return &values_; }

  template <class T>
  void write(const std::vector<T>& elements) const {
    kernels_.copy(values_.data, elements.data(), values_.bytes());
    kernels_.synchronize();
  }

  template <class T = uint8_t>
  [[nodiscard]] std::vector<T> read() const {
    std::vector<T> elements(values_.bytes() / sizeof(T));
    kernels_.copy(elements.data(), values_.data, values_.bytes());
    kernels_.synchronize();
    return elements;
  }

  [[nodiscard]] std::vector<float> floats() const {
    return with_type(values_.dtype, [&]<class T>(T) {
      std::vector<float> wide;
      for (const T element : read<T>()) wide.push_back(widen(element));
      return wide;
    });
  }

  [[nodiscard]] std::span<std::byte> bytes() const {
    return {static_cast<std::byte*>(values_.data), static_cast<size_t>(values_.bytes())};
  }

 private:
  Kernels& kernels_;
  Buffer memory_;
  Values values_;
};

/// The norm of the difference, over that of `expected`.
inline double relative_error(const std::vector<float>& found, const std::vector<float>& expected) {
  if (found.size() != expected.size()) return INFINITY;
  double error = 0;
  double norm = 1e-300;
  for (size_t i = 0; i < found.size(); ++i) {
    error += std::pow(double{found[i]} - expected[i], 2);
    norm += std::pow(double{expected[i]}, 2);
  }
  return std::sqrt(error / norm);
}

}  // namespace tare::comm
