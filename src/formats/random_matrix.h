// Made-up matrices in the smaller formats, for benchmarks and tests.
#pragma once

#include "core/tensor_source.h"

namespace tare {

/// Random codes under scales of either sign. They are computed as they are read, in whole rows.
TensorSource random_encoded(Encoding::Kind kind, int rows, int columns);

/// The same for a scaled kind, with any zero points, and no NaN.
/// FP8 codes are spread as trained weights are, but for the first row, which runs through them all.
TensorSource random_scaled(Encoding encoding, DType dtype, int rows, int columns);

/// A BF16 or F16 matrix, of which about this share of the weights, at random, are zeros.
TensorSource pruned_at_random(TensorSource source, double zeros);

}  // namespace tare
