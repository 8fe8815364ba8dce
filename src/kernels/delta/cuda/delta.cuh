// The steps of the gated delta rule on a GPU. Every kernel takes a token through these very
// functions, so its bits do not depend on which of them ran.
#pragma once

#include "kernels/delta/delta.h"
#include "kernels/rows/cuda/norm_rope.cuh"

namespace tare::cuda {

constexpr int kChunkTokens = 16;
constexpr int kElementsALane = kMaxDeltaHeadSize / kWarp;
/// So many neighbouring lanes share some columns. Each has four rows of every kDeltaBlock.
constexpr int kSharers = kDeltaBlock / 4;
constexpr int kRowBlocks = kMaxDeltaHeadSize / kDeltaBlock;

template <int Count>
struct alignas(4 * Count) Floats {
  float at[Count];
};

using Quad = Floats<4>;

/// A token as the rule takes it, padded with zeros. Its result replaces its value.
struct Prepared {
  Quad parts[DeltaShape::kValue + 1][kMaxDeltaHeadSize / 4];
  float strength;
  float decay;
  float skip;

  __device__ float& element(int part, int i) { return parts[part][i / 4].at[i % 4]; }
};

/// A thread's share of the matrix: some rows of `Columns` columns. No column depends on another.
template <int Columns>
struct MatrixShard {
  using Row = Floats<Columns>;

  int first_column;
  Row rows[4 * kRowBlocks] = {};

  __device__ __forceinline__ void load(const DeltaShape& shape, float* matrix) {
    with_memory(shape, matrix, [](Row& own, const Row& stored) { own = stored; });
  }
  __device__ __forceinline__ void save(const DeltaShape& shape, float* matrix) {
    with_memory(shape, matrix, [](const Row& own, Row& stored) { stored = own; });
  }

  /// The thread's columns of a token's value.
  __device__ __forceinline__ Row& value_of(Prepared& token) const {
    return *reinterpret_cast<Row*>(&token.element(DeltaShape::kValue, first_column));
  }

  /// Takes in a token, and returns the thread's columns of its result.
  template <bool IsMamba>
  __device__ __forceinline__ Row apply(Prepared& token) {
    const Row value = value_of(token);
    const float decay = token.decay;
    Row changes = IsMamba ? Row{} : times(token.parts[DeltaShape::kKey]);
#pragma unroll
    for (int i = 0; i < Columns; ++i) {
      changes.at[i] = fmaf(-decay, changes.at[i], value.at[i]) * token.strength;
    }
    for_each(token.parts[DeltaShape::kKey], [&](float weight, float& element, int column) {
      element = fmaf(decay, element, weight * changes.at[column]);
    });
    Row result = times(token.parts[DeltaShape::kQuery]);
    if constexpr (IsMamba) {
#pragma unroll
      for (int i = 0; i < Columns; ++i) result.at[i] = fmaf(token.skip, value.at[i], result.at[i]);
    }
    return result;
  }

 private:
  /// In memory a matrix is [row of a share][four columns][sharer][column].
  template <class Use>
  __device__ __forceinline__ void with_memory(const DeltaShape& shape, float* matrix,
                                              const Use& use) {
    matrix += (first_column / 4 * kSharers + lane_id() % kSharers) * 4 + first_column % 4;
    const int stride = round_up(shape.value_size, kDeltaBlock) * kSharers;
#pragma unroll
    for (int i = 0; i < 4 * kRowBlocks; ++i, matrix += stride) {
      if (i / 4 * kDeltaBlock < shape.key_size) use(rows[i], *reinterpret_cast<Row*>(matrix));
    }
  }

  /// Calls use(weight, element, column) for each element, with its row's weight in `vector`.
  template <class Use>
  __device__ __forceinline__ void for_each(const Quad* vector, const Use& use) {
#pragma unroll
    for (int block = 0; block < kRowBlocks; ++block) {
      const Quad weights = vector[block * kSharers + lane_id() % kSharers];
#pragma unroll
      for (int i = 0; i < 4 * Columns; ++i) {
        use(weights.at[i / Columns], rows[4 * block + i / Columns].at[i % Columns], i % Columns);
      }
    }
  }

  /// The thread's columns of vector * matrix.
  __device__ __forceinline__ Row times(const Quad* vector) {
    Row sums = {};
    for_each(vector, [&](float weight, float element, int column) {
      sums.at[column] = fmaf(weight, element, sums.at[column]);
    });
#pragma unroll
    for (float& sum : sums.at) sum = reduce_lanes<kSharers>(sum, Sum());
    return sums;
  }
};

/// A warp convolves one part of a token.
__device__ __forceinline__ void prepare(const DeltaHead& head, int position, int part,
                                        Prepared& token) {
  const float* bias = head.bias(part);
  float sums[kElementsALane];
#pragma unroll
  for (int i = 0; i < kElementsALane; ++i) {
    const int element = i * kWarp + lane_id();
    sums[i] = bias != nullptr && element < head.size(part) ? bias[element] : 0;
  }
#pragma unroll 4
  for (int at = head.window_start(position); at <= position; ++at) {
    const float* input = head.input(part, at);
    const float* weights = head.tap(part, position - at);
#pragma unroll
    for (int i = 0; i < kElementsALane; ++i) {
      const int element = i * kWarp + lane_id();
      if (element < head.size(part)) sums[i] = fmaf(input[element], weights[element], sums[i]);
    }
  }
  float squares = 0;
#pragma unroll
  for (float& sum : sums) {
    sum = activate(head.call.activation, sum);
    squares = fmaf(sum, sum, squares);
  }
  float scale = 1;
  if (part != DeltaShape::kValue) {
    scale = head.unit_scale(part, reduce_lanes(squares, Sum()));
  } else if (lane_id() == 0) {
    token.strength = head.strength(position);
    token.decay = head.decay(position);
    token.skip = head.skip();
  }
#pragma unroll
  for (int i = 0; i < kElementsALane; ++i) {
    token.element(part, i * kWarp + lane_id()) = sums[i] * scale;
  }
}

/// A warp normalises and gates one token's result.
__device__ __forceinline__ void finish(const DeltaHead& head, int position, Prepared& token) {
  const int size = head.shape.value_size;
  float squares = 0;
  for (int i = lane_id(); i < size; i += kWarp) {
    const float result = token.element(DeltaShape::kValue, i);
    squares = fmaf(result, result, squares);
  }
  const float scale = inverse_root_mean(reduce_lanes(squares, Sum()), size, head.call.epsilon);
  const int row = head.row(position);
  for (int i = lane_id(); i < size; i += kWarp) {
    const int column = head.index * size + i;
    const float gate = activate(Activation::kSilu, head.call.gates.row(row)[column]);
    float result = token.element(DeltaShape::kValue, i);
    if (!head.shape.is_mamba) result = result * scale * head.norm_weights()[i];
    store(head.call.out, row, column, result * gate);
  }
}

}  // namespace tare::cuda
