// What a plan does in one step: its launches, and the bytes that they move.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace tare {

struct LaunchReport {
  std::string work;    ///< "norm, matmul, rotate, store keys, store values"
  std::string matrix;  ///< The name of the one that it reads, if it does.
  /// Those of matrices are estimates, made without reading them.
  std::int64_t weight_bytes = 0;
  std::int64_t activation_bytes = 0;  ///< Read and written.
  std::int64_t cache_bytes = 0;       ///< Keys and values, read and written.
};

struct PlanReport {
  std::vector<LaunchReport> launches;
  std::int64_t buffer_bytes = 0;  ///< Of the rows between launches, which take turns in buffers.
};

struct Explanation {
  std::string device_description;
  std::vector<std::string> notes;
  int piece_rows = 0;  ///< More rows than these run in pieces.
  PlanReport fused;
  PlanReport unfused;
};

}  // namespace tare
