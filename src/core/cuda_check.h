// For the files that call the CUDA runtime.
#pragma once

#include <cuda_runtime_api.h>

namespace tare {

/// Throws unless the call succeeded. `doing` ends the sentence "CUDA failed while".
void check(cudaError_t status, const char* doing);

/// The architecture, such as 90, that the kernels which the driver chose were written for.
int kernel_architecture();

}  // namespace tare
