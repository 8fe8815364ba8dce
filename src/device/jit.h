// Compiles generated kernels while a program runs, and keeps them in the user's cache.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "device/device.h"

namespace tare::dev {

/// The size of the vectors of the SIMD target that the CPU's kernels use.
int vector_bytes();

/// Launches a kernel whose first argument is its number of tasks. Each task gets so much scratch
/// memory. On a GPU, a task with scratch is a block, and one without is a warp.
using GeneratedKernel =
    std::function<void(Device& device, std::span<const int64_t> arguments, int64_t scratch_bytes)>;

/// Each source defines `kernel`. Those that no cache has are compiled side by side.
std::vector<GeneratedKernel> load_kernels(const Device& device,
                                          const std::vector<std::string>& sources);

/// Compiles a shared library with the system's compiler, unless the cache has it, and returns the
/// address of one of its symbols. The library stays loaded.
void* load_host_symbol(const std::string& source, const std::vector<std::string>& flags,
                       const char* name);

/// What `compile` returns for this key, from the cache if an intact copy is there.
std::string cached_code(const std::string& key, const std::function<std::string()>& compile);

}  // namespace tare::dev

namespace tare::cuda {

constexpr int kGeneratedWarps = 8;

// A build without CUDA has neither of these, and no GPU to call them for.

/// Machine code for a compute capability such as 90, from NVRTC. It needs no GPU.
__attribute__((weak)) std::string compile_kernel(const std::string& source, int capability);
__attribute__((weak)) dev::GeneratedKernel load_kernel(const dev::Device& device,
                                                       const std::string& source);

}  // namespace tare::cuda
