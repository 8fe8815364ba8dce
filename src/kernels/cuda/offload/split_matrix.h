// A matrix whose first rows are on the GPU, and whose others are on the host.
#pragma once

#include <memory>
#include <optional>

#include "kernels/cuda/offload/relay.h"
#include "kernels/cuda/offload/streamer.h"

namespace tare::cuda {

/// What the split matrices of one GPU share.
struct Partners {
  Context& context;
  std::unique_ptr<Backend> host;
  Relay relay{context.gpu};
  std::optional<Streamer> streamer = {};
};

std::unique_ptr<PackedMatrix> pack_split(Partners& partners, const TensorSource& source,
                                         Weights weights, Split split);

}  // namespace tare::cuda
