// The way in to the GPU back end. A build without CUDA links absent.cpp instead.
#pragma once

#include <memory>

#include "kernels/backend.h"

namespace tare::cuda {

/// Throws an Error that says why, if no GPU can be used.
OpenedBackend open_backend(int threads, const DeviceOptions& options);

}  // namespace tare::cuda
