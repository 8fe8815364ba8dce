#include "core/error.h"
#include "kernels/cuda/backend.h"

namespace tare::cuda {

OpenedBackend open_backend(int /*threads*/, bool /*deterministic*/) {
  fail("this build of Tare has no CUDA kernels; install the CUDA toolkit and build it again");
}

}  // namespace tare::cuda
