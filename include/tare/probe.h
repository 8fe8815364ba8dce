// Measures what a device can do. The figures are kept in the user's cache, for Tare's cost models.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tare/device.h"
#include "tare/error.h"

namespace tare {

/// Reading so many bytes over and over, which shows the cache that holds them.
struct MemoryLevel {
  std::int64_t bytes = 0;       ///< For each thread, or on a GPU for all.
  double bytes_per_second = 0;  ///< Of all threads.
  double latency_seconds = 0;   ///< Of a load that depends on the one before it.
};

struct DeviceFigures {
  std::string device_description;
  std::vector<std::string> notes;
  double read_bytes_per_second = 0;  ///< From main memory.
  // The rest needs generated kernels. Without a compiler it is empty, and a note says so.
  double flops = 0;           ///< Of F32 multiply-adds, each counted as two.
  double launch_seconds = 0;  ///< For an empty kernel on all threads.
  std::vector<MemoryLevel> levels = {};
};

TARE_API DeviceFigures probe(const DeviceOptions& options = {});

}  // namespace tare
