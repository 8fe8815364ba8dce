// What the GPU's matmuls do with their sums.
#pragma once

#include "kernels/cuda/groups.cuh"

namespace tare::cuda {

template <class Product>
__device__ __forceinline__ void finish_head(const GroupsCalls& heads, int row, int column,
                                            const Product& product) {
  int own = column;
  const GroupsCall& call = call_for_column(heads, own);
  const HeadWriter writer(call, row);
  const int head = own / call.group_size;
  const int place = own % call.group_size;
  if (call.rotations.data == nullptr) return writer.write(head, place, product(column));
  const int half = call.group_size / 2;
  const float* turns = call.rotations.row(row) + place / 2;
  float a = product(column & ~1);
  float b = product(column | 1);
  turn(a, b, turns[0], turns[half]);
  writer.write(head, place / 2 + place % 2 * half, place % 2 == 0 ? a : b);
}

/// Writes one element of the output, given product(row of the matrix).
template <class Product>
__device__ __forceinline__ void finish(const MatmulCall& call, int row, int column,
                                       const Product& product) {
  const auto biased = [&](int i) {
    if (call.bf16_bias != nullptr) return product(i) + widen(call.bf16_bias[i]);
    return call.bias != nullptr ? product(i) + call.bias[i] : product(i);
  };
  if (call.heads.count > 0) return finish_head(call.heads, row, column, biased);
  float value = call.gate == Activation::kNone
                    ? biased(column)
                    : activate(call.gate, biased(2 * column)) * biased(2 * column + 1);
  value = activate(call.activation, value * call.scale);
  if (call.residual.data != nullptr) value += call.residual.row(row)[column];
  store(call.out, row, column, value);
}

}  // namespace tare::cuda
