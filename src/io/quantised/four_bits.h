// Modules whose four-bit codes are not integers: those of bitsandbytes, NVFP4 and MXFP4.
//
// Each function takes a module's parts, and gives its matrix without a name. Reading that throws if
// a scale is not valid, with a message that begins with `label`.
#pragma once

#include <string>

#include "io/quantised/parts.h"

namespace tare {

TensorSource read_bitsandbytes_matrix(ModuleParts& parts, const std::string& label);

/// As ModelOpt or compressed-tensors stores it.
TensorSource read_nvfp4_matrix(ModuleParts& parts, const std::string& label);

/// In ggml's encoding, which differs only in the order of a block's codes.
TensorSource read_mxfp4_matrix(ModuleParts& parts, const std::string& label);

}  // namespace tare
