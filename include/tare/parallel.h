// One model across several ranks. Rank 0 makes an Engine whose options name the ranks, and uses it
// like any other. The rest call `follow`.
#pragma once

#include "tare/engine.h"
#include "tare/transport.h"

namespace tare {

/// Loads this rank's share of the model, and runs rank 0's steps until its engine is destroyed.
/// Throws if a rank fails.
TARE_API void follow(const ModelSource& model, const EngineOptions& options);

}  // namespace tare
