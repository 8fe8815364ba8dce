#include "kernels/matmul/cuda/epilogue.cuh"
#include "kernels/matmul/cuda/finish.h"

namespace tare::cuda {
namespace {

constexpr int kMostThreads = 512;

/// Block x takes a row, and each thread one of its columns.
__device__ __forceinline__ int column_of_thread() {
  return static_cast<int>(blockIdx.y) * block_threads() + thread_id();
}

template <class Kernel, class... Arguments>
void launch_over(Gpu& gpu, Kernel kernel, int rows, int columns, const Arguments&... arguments) {
  const int threads = std::min(kMostThreads, round_up(columns, kWarp));
  launch(gpu, kernel, dim3(rows, ceil_div(columns, threads)), threads, 0, arguments...);
}

/// The products that a thread takes at once.
constexpr int kRun = 4;

/// Adds the parts of a run in order, and finishes it.
__device__ __forceinline__ void finish_run(const MatmulArguments& call, const View<3>& parts,
                                           int row, int column, int first) {
  const Rows& products = parts.first;
  const int count = products.width - column;
  float sums[kRun];
  load_run(sums, products.row(row) + column, count);
#pragma unroll 8
  for (int part = 1; part < parts.count; ++part) {
    float more[kRun];
    load_run(more, products.row(row) + part * parts.stride + column, count);
#pragma unroll
    for (int i = 0; i < kRun; ++i) sums[i] += more[i];
  }
  finish(call, row, {first + column, min(first + products.width, products_of(call))}, sums);
}

__global__ void finish_each(const __grid_constant__ MatmulArguments call, Rows products, int first,
                            const int32_t* listed) {
  wait_for_inputs();
  const int row = listed != nullptr ? listed[blockIdx.x] : static_cast<int>(blockIdx.x);
  const int column = kRun * column_of_thread();
  if (column < products.width) finish_run(call, {products, 1}, row, column, first);
}

/// With a norm, one block takes a whole row.
__global__ void __launch_bounds__(kMostThreads)
    add_parts(const __grid_constant__ MatmulArguments call, View<3> parts, NormRopeCall norm) {
  admit_next_kernel();
  if (norm.norm_weights != nullptr) prefetch_weights(norm.norm_weights, norm.group_size);
  wait_for_inputs();
  const int row = static_cast<int>(blockIdx.x);
  const int step = kRun * static_cast<int>(gridDim.y) * block_threads();
  for (int column = kRun * column_of_thread(); column < parts.first.width; column += step) {
    finish_run(call, parts, row, column, 0);
  }
  if (norm.norm_weights != nullptr) normalise_by_block(norm, row, 0);
}

__global__ void widen_each(Rows x, Rows out) {
  wait_for_inputs();
  const int row = static_cast<int>(blockIdx.x);
  const int column = column_of_thread();
  if (column >= out.stride) return;
  out.row(row)[column] = column < x.width ? load_as(x.dtype, x.data, row * x.stride + column) : 0;
}

}  // namespace

MatmulArguments rows_of(MatmulArguments call, int first, int count) {
  Rows& topk = call.routing.topk;
  const int tokens = call.routing.is_set() ? topk.count : call.x.count;
  // A routed call has a row for each choice in `out`, and perhaps in `x`.
  for (Rows* rows : {&call.x, &call.out}) {
    const int each = call.routing.is_set() ? rows->count / tokens : 1;
    *rows = rows->slice(first * each, count * each);
  }
  topk = topk.slice(first, count);
  call.addend = call.addend.slice(first, count);
  call.residual = call.residual.slice(first, count);
  call.prefill_rows = std::clamp(first + count - (tokens - call.prefill_rows), 0, count);
  for (NormRopeCall& heads : std::span(call.heads.calls, call.heads.count)) {
    heads.rope_table = heads.rope_table.slice(first, count);
    heads.out = heads.out.slice(first, count);
    if (heads.places != nullptr) heads.places += first;
  }
  return call;
}

void finish_products(Gpu& gpu, const MatmulArguments& call, const Rows& products, int first,
                     const int32_t* listed) {
  launch_over(gpu, finish_each, products.count, ceil_div(products.width, kRun), call, products,
              first, listed);
}

void finish_parts(Gpu& gpu, const MatmulArguments& call, const View<3>& parts,
                  const NormRopeCall* norm) {
  const int runs = ceil_div(parts.first.width, kRun);
  launch_over(gpu, add_parts, call.x.count, norm != nullptr ? std::min(runs, kMostThreads) : runs,
              call, parts, norm != nullptr ? *norm : NormRopeCall{});
}

void widen_rows(Gpu& gpu, const Rows& x, const Rows& out) {
  launch_over(gpu, widen_each, x.count, static_cast<int>(out.stride), x, out);
}

}  // namespace tare::cuda
