#include "core/cuda_check.h"

namespace tare {
namespace {

__global__ void probe() {}

}  // namespace

int kernel_architecture() {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, probe), "loading the kernels");
  return attributes.ptxVersion;
}

}  // namespace tare
