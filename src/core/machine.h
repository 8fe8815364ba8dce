// What the host allows this process.
#pragma once

#include <cstdint>

namespace tare {

/// Physical cores in the affinity mask, capped by the cgroup's CPU quota. At least 1.
int available_cores();

/// Bytes that can still be committed: the system's available memory, capped by the cgroup's limit.
int64_t available_host_bytes();

}  // namespace tare
