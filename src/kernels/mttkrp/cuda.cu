#include <cmath>

#include "device/warp.cuh"
#include "kernels/mttkrp/mttkrp.h"

namespace tare::cuda {
namespace {

constexpr int kThreads = 128;

/// A thread takes one column of one piece, so neighbours read a factor's row together.
__global__ void __launch_bounds__(kThreads, 8)
    take_fibres(const __grid_constant__ csr::MttkrpCall call) {
  admit_next_kernel();
  wait_for_inputs();
  const csr::Fibres& x = call.x;
  const int width = call.out.width;
  const int64_t index = int64_t{blockIdx.x} * kThreads + thread_id();
  if (index / width >= x.a.piece_count) return;
  const csr::Piece piece = x.a.pieces[index / width];
  const int column = static_cast<int>(index % width);
  const double* of_leaves = call.factors[x.others - 1] + column;
  double sum = 0;
#pragma unroll 4
  for (int fibre = piece.begin; fibre < piece.end; ++fibre) {
    double term = 0;
    for (int entry = x.start(fibre); entry < x.start(fibre + 1); ++entry) {
      term = fma(call.values.at<double>(entry), of_leaves[x.leaf(entry) * width], term);
    }
    for (int level = 0; level + 1 < x.others; ++level) {
      term *= call.factors[level][x.upper(fibre, level) * width + column];
    }
    sum += term;
  }
  (piece.is_whole() ? call.out.row<double>(piece.row)
                    : call.partial.row<double>(piece.slot))[column] = sum;
}

/// A warp takes a piece, and its lanes a fibre each.
__global__ void __launch_bounds__(kThreads)
    predict_pieces(const __grid_constant__ csr::PredictCall call) {
  admit_next_kernel();
  wait_for_inputs();
  const csr::Pattern& a = call.others.x.a;
  const int64_t index = int64_t{blockIdx.x} * block_warps() + warp_id();
  if (index >= a.piece_count) return;
  const csr::Piece piece = a.pieces[index];
  for (int fibre = piece.begin + lane_id(); fibre < piece.end; fibre += kWarp)
    call.take(piece.row, fibre);
}

}  // namespace

void mttkrp(dev::Cuda& device, const csr::MttkrpCall& call) {
  const int64_t threads = int64_t{call.x.a.piece_count} * call.out.width;
  launch(device.gpu, take_fibres, dim3(ceil_div(threads, int64_t{kThreads})), kThreads, 0, call);
}

void predict_entries(dev::Cuda& device, const csr::PredictCall& call) {
  launch(device.gpu, predict_pieces, dim3(ceil_div(call.others.x.a.piece_count, kThreads / kWarp)),
         kThreads, 0, call);
}

}  // namespace tare::cuda
