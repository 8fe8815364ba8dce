// The shape of a stencil's work, and a prediction of the tiling that will take the least time.
#pragma once

#include <array>

#include "device/device.h"
#include "tare/tensor_program.h"

namespace tare::gen {

/// Along z, y and x.
using Triple = std::array<int64_t, 3>;

struct StencilShape {
  Triple extent = {1, 1, 1};
  Triple reach = {};
  std::array<bool, 3> wraps = {};
  int element_bytes = 0;
  int lanes = 0;
  bool is_gpu = false;
  int fields = 0;
  int computed = 0;  ///< The fields that do not just remember another's last value.
  /// The rings of each of those. A step writes over the last but one, unless it still reads that
  /// one at other places. A single thread, which takes rows in order, can write over the last.
  int turns = 2;
  int coefficients = 0;
  int instructions = 0;  ///< For one place.
  int tapped_planes = 0;

  /// The places that a tile has along an axis, with so many steps still to go.
  [[nodiscard]] int64_t span(const StencilTiling& tiling, int axis, int64_t steps) const;
  [[nodiscard]] int64_t tasks(const StencilTiling& tiling) const;
  /// The bytes that one pass reads, halos included.
  [[nodiscard]] int64_t read_bytes(const StencilTiling& tiling) const;
};

/// A task's scratch memory, as the prelude's Pass describes it.
struct Rings {
  Rings(const StencilShape& shape, const StencilTiling& tiling);

  int64_t pitch;
  int64_t plane;
  int64_t margin;
  int64_t depth;
  int64_t bytes;
};

/// The most scratch that a task may have.
int64_t scratch_limit(const dev::Device& device);
/// Whole vectors in a row, no more than the grid, and passes that take about equally many steps.
StencilTiling fitted(StencilTiling tiling, const StencilShape& shape, int64_t steps);
/// Weighs the bytes that more steps in a pass save against the halos that they repeat.
StencilTiling predict_tiling(const StencilShape& shape, int64_t steps, const dev::Device& device);

}  // namespace tare::gen
