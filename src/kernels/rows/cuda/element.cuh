// What kernels do to single elements.
#pragma once

#include "device/warp.cuh"
#include "kernels/rows/rows.h"

namespace tare::cuda {

__device__ __forceinline__ float activate(Activation activation, float x) {
  if (activation == Activation::kNone) return x;
  if (activation == Activation::kTanh) return tanhf(x);
  if (activation == Activation::kRelu) return x < 0 ? 0 : x;
  if (activation == Activation::kSigmoid) return 1 / (1 + expf(-x));
  if (activation == Activation::kGelu) return x / 2 * (1 + erff(x * kHalfRoot));
  const float gate = activation == Activation::kSilu ? x : x * fmaf(x * x, kGeluCubic, kGeluLinear);
  return x / (1 + expf(-gate));
}

/// Element `index` of `data`, which is of that type.
__device__ __forceinline__ float load_as(DType dtype, const void* data, int64_t index) {
  return dtype == DType::kBF16  ? widen(static_cast<const BFloat16*>(data)[index])
         : dtype == DType::kF16 ? widen(static_cast<const Float16*>(data)[index])
                                : static_cast<const float*>(data)[index];
}

/// Rounds `value` to `dtype`, as element `index` of `data`.
__device__ __forceinline__ void store_as(DType dtype, void* data, int64_t index, float value) {
  if (dtype == DType::kBF16) {
    static_cast<BFloat16*>(data)[index] = narrow<BFloat16>(value);
  } else if (dtype == DType::kF16) {
    static_cast<Float16*>(data)[index] = narrow<Float16>(value);
  } else {
    static_cast<float*>(data)[index] = value;
  }
}

__device__ __forceinline__ void store(const Rows& rows, int row, int column, float value) {
  store_as(rows.dtype, rows.data, row * rows.stride + column, value);
}

}  // namespace tare::cuda
