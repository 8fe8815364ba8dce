// Times the matmul on packed weights, beside dense ones and the device's own library.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tare/device.h"
#include "tare/error.h"

namespace tare {

struct MatrixShape {
  int rows = 0;
  int columns = 0;
};

struct MatmulBenchOptions {
  DeviceOptions device;
  /// As it starts, one layer of Llama 8B: q/k/v, the output, gate/up and down.
  std::vector<MatrixShape> shapes = {{6144, 4096}, {4096, 4096}, {28672, 4096}, {4096, 14336}};
  std::vector<int> batches = {1, 8};  ///< Each from 1 to 4096.
  /// "bf16", "int8", "int4", "binary", "scaled-int8", "scaled-int4" or "fp8". The dense peers are
  /// BF16, whatever this is.
  std::string format = "bf16";
  double sparsity = 0;  ///< The share of BF16 weights that are zeros.
  /// The products cycle through copies of a matrix that take this much, so no cache holds them.
  std::int64_t working_set_bytes = 400'000'000;
};

/// Times are medians, for one product.
struct MatmulTiming {
  MatrixShape shape;
  int batch = 0;
  std::string format;  ///< The layout that the matrix got.
  double bits_per_weight = 0;
  double seconds = 0;
  double dense_seconds = 0;  ///< The same kernel on dense weights.
  /// The fastest of cuBLASLt's eight suggestions, in BF16. Zero on a device without the library.
  double library_seconds = 0;
  double fraction_of_limit = 0;  ///< The weights' bytes a second, over the memory's.
};

struct MatmulBenchResult {
  std::string device_description;
  std::vector<std::string> notes;
  double read_bytes_per_second = 0;  ///< What the device's memory delivers, as measured.
  std::vector<MatmulTiming> timings;
};

/// Uses random weights, and throws if a product is wrong.
TARE_API MatmulBenchResult bench_matmul(const MatmulBenchOptions& options);

}  // namespace tare
