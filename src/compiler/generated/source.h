// Writes a nest of loops as C++, which is CUDA too. The text has only the words in this file and in
// the prelude, and numbers that count its own variables. All other numbers are arguments.
#pragma once

#include <string>
#include <vector>

#include "compiler/generated/loops.h"
#include "device/jit.h"

namespace tare::gen {

/// The text of each file in the folder `prelude`.
namespace prelude {
extern const char *const base, *const cpu, *const cuda, *const functions, *const probe,
                                                                              *const wavefront;
}

Target target_for(Device device);

/// Defines run(arguments, task, scratch), and the kernel that calls it.
struct Source {
  std::string text;
  int lanes = 0;
  bool is_stencil = false;
  /// The first is the number of tasks. Addresses are left for the launch to fill in.
  std::vector<int64_t> arguments = {};

  /// With its prelude.
  [[nodiscard]] std::string whole(const Target& target) const;
};

// After the number of tasks, a kernel takes the first of them, the address of a flag for bad
// indices, and its buffers.
constexpr int kFirstTaskArgument = 1;
constexpr int kFlagArgument = 2;
constexpr int kFirstBuffer = 3;

Source write_kernel(const LoopNest& nest);

/// The members of a stencil's Step that compute one place. The arguments that they need are added
/// to `arguments`, at whose end the inputs' addresses must be.
/// `axes` has the name of each loop's axis, from 0 for z to 2 for x.
std::string write_point(const StencilPoint& point, const std::vector<int>& sources,
                        const std::vector<int>& axes, std::vector<int64_t>& arguments);

/// What a nest computes: "maximum of rows, exponential, divide".
std::string describe_work(const LoopNest& nest);

}  // namespace tare::gen
