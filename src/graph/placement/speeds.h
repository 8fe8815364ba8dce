// The speeds by which a model is split. They are measured once and kept, so that a split repeats.
#pragma once

#include "kernels/backend.h"
#include "tare/explanation.h"

namespace tare {

/// Those of a GPU, its host and their link: from the user's cache, or else measured now.
Speeds speeds_of(Backend& backend);

}  // namespace tare
