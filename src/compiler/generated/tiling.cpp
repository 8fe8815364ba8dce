#include "compiler/generated/tiling.h"

#include "core/error.h"
#include "core/numeric.h"
#include "device/cuda.h"
#include "device/figures.h"
#include "device/jit.h"

namespace tare::gen {
namespace {

constexpr int kMostSteps = 64;

int64_t side_of(const StencilTiling& tiling, int axis) {
  return axis == 0 ? tiling.depth : axis == 1 ? tiling.rows : tiling.columns;
}

/// What the prediction knows of a device. Its speeds are the probe's, or else typical ones.
struct Machine {
  explicit Machine(const dev::Device& device) {
    const bool is_gpu = device.is_gpu();
    // Two blocks share a multiprocessor, so that one computes while the other waits.
    workers =
        is_gpu ? 2 * static_cast<const dev::Cuda&>(device).gpu.multiprocessors : device.threads();
    cache_bytes = is_gpu ? scratch_limit(device) / 2 : dev::core_cache_bytes();
    // A few cores share the last level, which the grid streams through as well.
    const int64_t shared = device.costs().cache_bytes / 4 / std::min<int64_t>(workers, 8);
    most_bytes = std::min(scratch_limit(device), 2 * cache_bytes + shared);
    const dev::Figures figures = dev::saved_figures(device).value_or(dev::Figures{});
    bytes_per_second = figures.read_bytes_per_second > 0 ? figures.read_bytes_per_second
                       : is_gpu                          ? 1e10 * workers
                                                         : 1.2e10 * std::min<double>(workers, 8);
    operations_per_second = figures.flops > 0
                                ? figures.flops / 2
                                : (is_gpu ? 1e11 : 1.5e9 * dev::vector_bytes()) * workers;
  }

  int64_t workers;
  int64_t cache_bytes;  ///< That a worker has to itself.
  int64_t most_bytes;   ///< Of its rings.
  double bytes_per_second;
  double operations_per_second;
};

double predicted_seconds(const StencilShape& shape, const StencilTiling& tiling, int64_t steps,
                         const Machine& machine) {
  const Rings rings(shape, tiling);
  const auto missed = [&](int64_t bytes) {
    return std::clamp(1.0 * bytes / machine.cache_bytes - 0.6, 0.0, 1.0);
  };
  // A vector from the core's own cache costs about one instruction, and four more from the shared
  // one. A step finds what the step before it has just used, unless even that is too much to hold.
  const double carried = 2.0 * shape.reach[0] / tiling.planes;
  const int written = shape.turns == 1 ? 0 : shape.computed;
  const double streams = shape.tapped_planes + written - 2.0 * shape.reach[0] + carried;
  const int64_t plane_bytes =
      shape.span(tiling, 1, tiling.steps) * rings.pitch * shape.element_bytes;
  const int64_t recent = (shape.computed + written + shape.coefficients) * tiling.planes +
                         2 * shape.reach[0] * shape.computed;
  const double misses = missed(rings.bytes) * (carried * shape.computed + shape.coefficients) +
                        missed(recent * plane_bytes) * (shape.fields + written);
  const double instructions = shape.instructions + streams + 4 * misses;
  // Each row and each plane has some work of its own too.
  double operations = 0;
  for (int left = 0; left <= tiling.steps; ++left) {
    const double each =
        left < tiling.steps ? instructions : 6.0 * (shape.fields + shape.coefficients);
    const double row = each * round_up(shape.span(tiling, 2, left), shape.lanes) +
                       40.0 * shape.lanes / tiling.planes;
    operations += shape.span(tiling, 0, left) *
                  (shape.span(tiling, 1, left) * row + 200.0 * shape.lanes / tiling.planes);
  }
  const int64_t tasks = shape.tasks(tiling);
  const double results = 1.0 * shape.fields * shape.element_bytes * shape.extent[0] *
                         shape.extent[1] * shape.extent[2];
  const double pass = operations * shape.element_bytes / 4 * round_up(tasks, machine.workers) /
                          machine.operations_per_second +
                      (shape.read_bytes(tiling) + results) / machine.bytes_per_second + 5e-6;
  return pass * steps / tiling.steps;
}

}  // namespace

int64_t StencilShape::span(const StencilTiling& tiling, int axis, int64_t steps) const {
  const int64_t halo = round_up(reach.at(axis) * steps, axis == 2 && !is_gpu ? lanes : 1);
  const int64_t whole = side_of(tiling, axis) + 2 * halo;
  return wraps.at(axis) ? whole : std::min(whole, extent.at(axis));
}

int64_t StencilShape::tasks(const StencilTiling& tiling) const {
  return ceil_div(extent[0], tiling.depth) * ceil_div(extent[1], tiling.rows) *
         ceil_div(extent[2], tiling.columns);
}

int64_t StencilShape::read_bytes(const StencilTiling& tiling) const {
  int64_t bytes = tasks(tiling) * (fields + coefficients) * element_bytes;
  for (int axis = 0; axis < 3; ++axis) bytes *= span(tiling, axis, tiling.steps);
  return bytes;
}

Rings::Rings(const StencilShape& shape, const StencilTiling& tiling)
    : depth((tiling.steps + (shape.turns == 1 ? tiling.steps : 1)) * shape.reach[0] +
            tiling.planes) {
  const int64_t width =
      round_up(shape.span(tiling, 2, tiling.steps), shape.is_gpu ? 1 : shape.lanes);
  const int64_t rows = shape.span(tiling, 1, tiling.steps) +
                       (shape.turns == 1 ? tiling.steps * (shape.reach[1] + 1) : 0);
  // With rows, the pitch is a constant of the source, so it has few values. Odd numbers of vectors
  // spread rows and planes over the sets of a cache.
  const auto odd = [&](int64_t elements) {
    return shape.is_gpu ? elements : (elements / shape.lanes | 1) * shape.lanes;
  };
  pitch = shape.is_gpu || shape.extent[1] == 1 ? width : odd(round_up(width - shape.lanes, 32));
  plane = odd(rows * pitch);
  margin = round_up(shape.reach[1] * pitch + shape.reach[2], shape.lanes) + shape.lanes;
  const int64_t planes = (shape.computed * shape.turns + shape.coefficients) * depth;
  bytes = (planes * plane + 2 * margin) * shape.element_bytes;
}

int64_t scratch_limit(const dev::Device& device) {
  return device.is_gpu() ? static_cast<const dev::Cuda&>(device).gpu.shared_bytes : 32 << 20;
}

StencilTiling fitted(StencilTiling tiling, const StencilShape& shape, int64_t steps) {
  const auto even = [](int64_t part, int64_t whole) {
    return ceil_div(whole, ceil_div(whole, std::clamp<int64_t>(part, 1, whole)));
  };
  return {
      .steps = static_cast<int>(even(std::min(tiling.steps, kMostSteps), steps)),
      .planes = shape.extent[0] == 1 ? 1 : std::clamp(tiling.planes, 1, 4),
      .depth = even(tiling.depth, shape.extent[0]),
      .rows = even(tiling.rows, shape.extent[1]),
      .columns = round_up(even(tiling.columns, shape.extent[2]), shape.is_gpu ? 1 : shape.lanes)};
}

StencilTiling predict_tiling(const StencilShape& shape, int64_t steps, const dev::Device& device) {
  const Machine machine(device);
  // The planes are a constant of the source, and so must not depend on the sizes.
  const bool is_light =
      shape.instructions < 60 && shape.fields + shape.coefficients <= 2 && !shape.is_gpu;
  const int planes = shape.reach[0] == 0 || shape.instructions > 150 ? 1 : is_light ? 4 : 2;
  StencilTiling best;
  double least = INFINITY;
  for (const int in_pass : {1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 24, 32, 64}) {
    for (int64_t columns = shape.extent[2]; columns > 0;
         columns = columns > shape.lanes ? columns * 3 / 4 : 0) {
      for (int64_t rows = shape.extent[1]; rows > 0; rows = rows * 7 / 8) {
        StencilTiling tiling =
            fitted({in_pass, planes, shape.extent[0], rows, columns}, shape, steps);
        if (Rings(shape, tiling).bytes > machine.most_bytes) continue;
        const int64_t across = shape.tasks(tiling);
        for (const int64_t cuts :
             {int64_t{1}, ceil_div(machine.workers, across), machine.workers}) {
          tiling.depth = ceil_div(shape.extent[0], cuts);
          const double seconds = predicted_seconds(shape, tiling, steps, machine);
          if (seconds < least) std::tie(best, least) = std::pair(tiling, seconds);
        }
      }
    }
  }
  if (best.steps == 0)
    fail("the stencil reaches too far for a tile to fit the device's fast memory");
  return fitted(best, shape, steps);
}

}  // namespace tare::gen
