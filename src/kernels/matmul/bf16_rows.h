// Matrices that come from BF16 rows and work on them, as another framework holds its tensors.
#pragma once

#include "kernels/matmul/matmul.h"

namespace tare {

/// For a GPU, `weights` may also be on the host.
TARE_KERNEL(std::unique_ptr<PackedMatrix>, pack_bf16, const Rows& weights);
TARE_KERNEL(void, multiply_bf16, const PackedMatrix& matrix, const Rows& x, const BFloat16* bias,
            const Rows& out);
/// out = x * matrix, for a lossless or dense BF16 matrix. Neither `x` nor `out` needs padding.
TARE_KERNEL(void, multiply_untransposed_bf16, const PackedMatrix& matrix, const Rows& x,
            const Rows& out);
TARE_KERNEL(void, gather_bf16, const PackedMatrix& matrix, const int32_t* ids, const Rows& out);

}  // namespace tare
