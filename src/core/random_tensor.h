// Made-up weights, for benchmarks and tests.
#pragma once

#include "core/tensor_source.h"

namespace tare {

struct RandomTensor {
  std::string name;  ///< Seeds the values too.
  DType dtype = DType::kBF16;
  std::vector<int64_t> shape;  ///< Rows run along the last dimension.
  float mean = 0;
  float deviation = 0.02F;
};

/// Normal values whose scale varies by row and by column, as that of trained weights does. They are
/// computed as they are read, in whole rows, and are the same every time.
TensorSource random_tensor(const RandomTensor& description);

}  // namespace tare
