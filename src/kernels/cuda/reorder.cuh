// Brings x into the order in which a matrix holds its columns.
#pragma once

#include "formats/scaled/tiles.cuh"
#include "kernels/cuda/groups.cuh"
#include "kernels/cuda/kernels.h"

namespace tare::cuda {

/// A block takes a row. It does a matmul's prologue first, with the same bits.
template <class T>
__global__ void reorder_columns(Rows x, RowNorm norm, const int32_t* order, Rows out) {
  admit_next_kernel();
  wait_for_inputs();
  const int row = static_cast<int>(blockIdx.x);
  const bool normalises = norm.weights != nullptr;
  const float factor = normalises ? norm_factor(x.row(row), x.width, norm.epsilon) : 1;
#pragma unroll 4
  for (int i = thread_id(); i < out.stride; i += block_threads()) {
    T value{};
    if (i < x.width) {
      const int column = order[i];
      value = normalises ? narrow<T>(x.row(row)[column] * factor * norm.weights[column])
                         : x.row<T>(row)[column];
    }
    out.row<T>(row)[i] = value;
  }
}

/// The call as a format's kernels take it.
template <class Format>
MatmulCall in_order_of(Context& /*context*/, const Format& /*format*/, const MatmulCall& call) {
  return call;
}

template <class Code, class T>
MatmulCall in_order_of(Context& context, const ScaledTiles<Code, T>& format, MatmulCall call) {
  call.prompt_rows = 0;  // On their way to cuBLASLt, the weights would be rounded.
  if (format.order() == nullptr) return call;
  const int64_t stride = format.view().shape.stride();
  const Rows ordered{context.unpacked.reserve<T>(context.gpu, call.x.count * stride), kDTypeOf<T>,
                     call.x.count, call.x.width, stride};
  launch(context.gpu, reorder_columns<T>, call.x.count, 512, 0, call.x, call.norm, format.order(),
         ordered);
  call.x = ordered;
  call.norm = {};
  return call;
}

}  // namespace tare::cuda
