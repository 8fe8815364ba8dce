// Experts that were quantised together, in tensors whose first dimension counts them.
#pragma once

#include <string>
#include <vector>

#include "io/checkpoint.h"

namespace tare {

/// transformers holds a stack as bare parameters, `up_proj` and `up_proj_scale_inv`. This gives
/// them the names that a module's have, `up_proj.weight` and `up_proj.weight_scale_inv`. A bias
/// keeps its name.
void name_stacks_as_modules(TensorMap& tensors);

/// If the module under `prefix` is a stack, removes its tensors and returns each expert's slices
/// of them, under the same names. Otherwise it returns none.
std::vector<TensorMap> take_stacked_module(TensorMap& tensors, const std::string& prefix);

}  // namespace tare
