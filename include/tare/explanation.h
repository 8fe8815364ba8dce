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

/// As measured on this machine.
struct Speeds {
  // Bytes a second: read by the GPU, read by the CPU, and copied from the host to the GPU.
  double gpu = 0;
  double host = 0;
  double link = 0;
  double round_trip = 0;  ///< The seconds for a row to reach the host, and another to come back.
};

struct PlacedMatrix {
  std::string name;
  std::int64_t gpu_bytes = 0;
  std::int64_t host_bytes = 0;
};

/// How a model that is too large for its GPU is split. Sizes are estimates.
struct PlacementReport {
  std::vector<PlacedMatrix> matrices;  ///< Empty if nothing is split.
  std::int64_t gpu_bytes = 0;
  std::int64_t host_bytes = 0;  ///< The weights that the CPU multiplies, or looks up.
  /// The host's second copy of those, which travels to the GPU in each step that has prompts.
  std::int64_t streamed_bytes = 0;
  // What the GPU keeps beside its weights.
  std::int64_t workspace_bytes = 0;
  std::int64_t kv_bytes = 0;
  Speeds speeds;
  double token_seconds = 0;  ///< A projection from those speeds, for one token's matmuls.
};

struct Explanation {
  std::string device_description;
  std::vector<std::string> notes;
  int piece_rows = 0;  ///< More rows than these run in pieces.
  PlanReport fused;
  PlanReport unfused;
  PlacementReport placement = {};
};

}  // namespace tare
