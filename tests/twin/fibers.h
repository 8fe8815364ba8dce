// Runs a kernel's blocks one after another, and each block's threads as fibers.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>

namespace tare::twin {

struct Dim3 {
  // NOLINTNEXTLINE(google-explicit-constructor): CUDA's converts from a number too
  Dim3(unsigned across = 1, unsigned down = 1, unsigned deep = 1) : x(across), y(down), z(deep) {}

  unsigned x;
  unsigned y;
  unsigned z;
};

/// Where the running fiber is.
struct Position {
  Dim3 thread;
  Dim3 block;
  Dim3 block_size;
  Dim3 grid_size;
  std::byte* shared = nullptr;  ///< The launch's shared memory, which starts as NaNs.
  bool has_waited = false;      ///< Whether any thread has called wait_for_inputs().
};

Position& position();

/// Throws if a GPU would refuse the launch, or if its threads diverge around a barrier.
void run_grid(Dim3 blocks, int threads, int shared_bytes, const std::function<void()>& kernel);

/// Runs a launch now or, while Gpu::record is at work, keeps it with its arguments for replays.
void submit(std::function<void()> launch);

void meet_block();

/// What one lane shows the others of its warp.
using Offer = std::array<uint32_t, 6>;

/// Waits for the warp's other lanes, and returns all 32 offers. They last until the next meeting.
const Offer* meet_warp(const Offer& offer);

}  // namespace tare::twin
