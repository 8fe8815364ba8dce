#include "kernels/cuda/epilogue.cuh"
#include "kernels/cuda/finish.h"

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

TARE_HOST_DEVICE int products_per_output(const MatmulCall& call) {
  return call.gate == Activation::kNone ? 1 : 2;
}

__global__ void finish_each(const __grid_constant__ MatmulCall call, Rows products, int first,
                            const int32_t* listed) {
  wait_for_inputs();
  const int per_output = products_per_output(call);
  const int column = first / per_output + column_of_thread();
  if (column_of_thread() >= products.width / per_output || column >= call.out.width) return;
  const int row = listed != nullptr ? listed[blockIdx.x] : static_cast<int>(blockIdx.x);
  const float* from = products.row(row);
  finish(call, row, column, [&](int product) { return from[product - first]; });
}

__global__ void widen_each(Rows x, Rows out) {
  wait_for_inputs();
  const int row = static_cast<int>(blockIdx.x);
  const int column = column_of_thread();
  if (column >= out.stride) return;
  out.row(row)[column] = column >= x.width         ? 0
                         : x.dtype == DType::kBF16 ? widen(x.row<BFloat16>(row)[column])
                         : x.dtype == DType::kF16  ? widen(x.row<Float16>(row)[column])
                                                   : x.row(row)[column];
}

}  // namespace

MatmulCall rows_of(MatmulCall call, int first, int count) {
  Rows& choices = call.routing.choices;
  const int tokens = call.routing.is_set() ? choices.count : call.x.count;
  // A routed call has a row for each choice in `out`, and perhaps in `x`.
  for (Rows* rows : {&call.x, &call.out}) {
    const int each = call.routing.is_set() ? rows->count / tokens : 1;
    *rows = rows->slice(first * each, count * each);
  }
  choices = choices.slice(first, count);
  call.residual = call.residual.slice(first, count);
  call.prompt_rows = std::clamp(first + count - (tokens - call.prompt_rows), 0, count);
  for (GroupsCall& heads : std::span(call.heads.calls, call.heads.count)) {
    heads.rotations = heads.rotations.slice(first, count);
    heads.out = heads.out.slice(first, count);
    if (heads.places != nullptr) heads.places += first;
  }
  return call;
}

void finish_products(Gpu& gpu, const MatmulCall& call, const Rows& products, int first,
                     const int32_t* listed) {
  launch_over(gpu, finish_each, products.count, products.width / products_per_output(call), call,
              products, first, listed);
}

void widen_rows(Gpu& gpu, const Rows& x, const Rows& out) {
  launch_over(gpu, widen_each, x.count, static_cast<int>(out.stride), x, out);
}

}  // namespace tare::cuda
