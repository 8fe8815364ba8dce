// Runs a TensorGraph as a few generated kernels, in the caller's memory and on its threads or
// stream.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "tare/device.h"
#include "tare/tensor_graph.h"

namespace tare {

struct KernelReport {
  std::string work;  ///< "max, sum, exp, divide"
  std::int64_t read_bytes = 0;
  std::int64_t written_bytes = 0;
  std::string source;  ///< Without the prelude that all kernels share.
};

/// The addresses of a run's tensors, in the memory of its device. Outputs overlap nothing.
struct TensorAddresses {
  std::vector<void*> inputs;
  std::vector<void*> outputs;
  void* workspace = nullptr;  ///< Of workspace_bytes(), at a multiple of 64.
};

/// Sizes, strides and constants are arguments of the kernels, so a program for other ones seldom
/// compiles anything. Any thread may call any method.
class TARE_API TensorProgram {
 public:
  /// For the CPU or the calling thread's current GPU. Throws an Error of kind kSystem if there is
  /// no compiler: $CXX or c++ for the CPU, and NVRTC for a GPU.
  TensorProgram(const TensorGraph& graph, Device device);
  TensorProgram(TensorProgram&&) noexcept;
  ~TensorProgram();

  [[nodiscard]] std::int64_t workspace_bytes() const;
  /// No result depends on the number of threads.
  void run(const TensorAddresses& operands, const Executor& executor = {}) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// The kernels of a graph's program. It needs neither the device nor a compiler.
TARE_API std::vector<KernelReport> explain(const TensorGraph& graph, Device device);

/// How a stencil's work is cut up. No choice changes a bit of the result.
struct StencilTiling {
  int steps = 0;   ///< That one pass over memory takes.
  int planes = 0;  ///< That are computed together, and share their loads.
  /// A tile's places along the three axes. Two axes are the first and the last of those.
  std::int64_t depth = 0;
  std::int64_t rows = 0;
  std::int64_t columns = 0;

  auto operator<=>(const StencilTiling&) const = default;
};

struct StencilReport {
  StencilTiling tiling;
  std::int64_t passes = 0;
  KernelReport kernel;  ///< With the bytes of all passes.
};

/// Repeats a step whose outputs are its first inputs, the fields, one step later. Several steps
/// are taken within each tile, while it is in the cache. The other inputs are coefficients.
class TARE_API Stencil {
 public:
  /// Why a step is no stencil, or nothing if it is one. Its fields must have one shape, with at
  /// most three axes longer than 1, and be F32 or F64. It may only read nearby places.
  static std::string objection(const TensorGraph& step);

  /// Throws if there is an objection.
  Stencil(const TensorGraph& step, Device device);
  Stencil(Stencil&&) noexcept;
  ~Stencil();

  [[nodiscard]] std::int64_t workspace_bytes() const;
  /// Takes at least one step, and leaves the inputs as they are. Outputs are row-major. It compiles
  /// as a TensorProgram does. Without a tiling, it takes the tuned one or else the predicted one.
  void run(const TensorAddresses& operands, std::int64_t steps, const Executor& executor = {},
           const StencilTiling& tiling = {}) const;
  /// Times such runs, starting from the predicted tiling, and keeps the quickest for later ones.
  void tune(const TensorAddresses& operands, std::int64_t steps,
            const Executor& executor = {}) const;
  [[nodiscard]] StencilReport explain(std::int64_t steps, const Executor& executor = {}) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tare
