// What an engine needs on its GPU besides the weights, and so where those go.
#pragma once

#include <string>

#include "graph/placement/placement.h"
#include "models/model.h"
#include "tare/engine.h"

namespace tare {

/// It splits nothing on the CPU, or if the GPU has room. Throws if the model fits nowhere.
Placement place_model(Backend& backend, const Model& model, const EngineOptions& options);

/// One line for the user about a model that was split.
std::string note_on(const PlacementReport& report);

}  // namespace tare
