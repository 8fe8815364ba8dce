// The way in to matrices that a GPU shares with the host.
#pragma once

#include <memory>

#include "kernels/cuda/kernels.h"
#include "kernels/offload.h"

namespace tare::cuda {

/// `context` is that of `backend`, and both must outlive the result.
std::unique_ptr<Offload> make_offload(Backend& backend, Context& context);

}  // namespace tare::cuda
