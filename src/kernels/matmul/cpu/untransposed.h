// The product of some rows and a matrix as it stands, where a matmul takes its transpose.
#pragma once

#include "kernels/matmul/matmul.h"

namespace tare::cpu {

/// out = x * matrix, for a BF16 matrix and rows of floats. Those of `out` have room for a multiple
/// of 32.
void multiply_untransposed(dev::Cpu& device, const PackedMatrix& matrix, const Rows& x,
                           const Rows& out);

}  // namespace tare::cpu
