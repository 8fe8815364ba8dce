// From the tensors of a quantised checkpoint to encoded matrices.
#pragma once

#include <map>
#include <string>

#include "io/checkpoint.h"
#include "io/quantised/scheme.h"

namespace tare {

/// Replaces the tensors of each quantised module, whatever its name, by an encoded `NAME.weight`,
/// or for a stack of experts by `NAME.weight.0` and so on. MXFP4's are `NAME.0`. Drops the scales
/// of activations and of the KV cache. It checks every type and shape, but reads no weight. Returns
/// the bytes that each new matrix takes in the files.
std::map<std::string, int64_t> restore_quantised(Checkpoint& checkpoint, const Quantisation& scheme,
                                                 const std::string& origin);

}  // namespace tare
