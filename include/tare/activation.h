// The functions that a graph may apply to each element.
#pragma once

#include <cstdint>

namespace tare {

enum class Activation : std::uint8_t { kNone, kSilu, kGeluTanh, kTanh, kRelu, kSigmoid, kGelu };

enum class Reduction : std::uint8_t { kSum, kMax };

}  // namespace tare
