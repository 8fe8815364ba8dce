// What the host allows this process.
#pragma once

#include <cstdint>
#include <filesystem>
#include <span>

namespace tare {

/// Physical cores in the affinity mask, capped by the cgroup's CPU quota. At least 1.
int available_cores();

/// Bytes that can still be committed: the system's available memory, capped by the cgroup's limit.
int64_t available_host_bytes();

// The same, for the given logical CPUs and for a copy of /proc and /sys under `root`.
int available_cores(const std::filesystem::path& root, std::span<const int> cpus);
int64_t available_host_bytes(const std::filesystem::path& root);

}  // namespace tare
