#include "twin/fibers.h"

#include <algorithm>
#include <boost/context/fiber.hpp>
#include <memory>
#include <span>
#include <stdexcept>
#include <vector>

namespace tare::twin {
namespace {

constexpr int kWarp = 32;
constexpr int kMostThreads = 1024;
constexpr size_t kStackBytes = 64 << 10;

enum class Waits : uint8_t { kNothing, kWarp, kBlock, kFinished };

struct Thread {
  boost::context::fiber fiber;  // The thread while it is stopped, and the scheduler while it runs.
  Waits waits = Waits::kNothing;
  int meetings = 0;
};

struct Machine {
  Position position;
  std::vector<Thread> threads = std::vector<Thread>(kMostThreads);
  /// Two sets, so that a lane may make its next offer while others still read the last.
  Offer offers[2][kWarp] = {};
  std::unique_ptr<std::byte[]> stacks{new std::byte[kMostThreads * kStackBytes]};
};

Machine& machine() {
  thread_local Machine own;
  return own;
}

struct BorrowedStack {
  std::byte* top;

  [[nodiscard]] boost::context::stack_context allocate() const { return {kStackBytes, top}; }
  void deallocate(boost::context::stack_context& /*stack*/) const {}
};

void wait(Waits what) {
  Thread& self = machine().threads[position().thread.x];
  self.waits = what;
  self.fiber = std::move(self.fiber).resume();
}

/// Runs a warp until it ends or reaches a barrier of the block. Returns whether it has ended.
bool run_warp(std::span<Thread> lanes, unsigned first) {
  for (bool backwards = false;; backwards = !backwards) {
    // The order alternates, so that a lane which relies on being first or last goes wrong.
    for (unsigned turn = 0; turn < kWarp; ++turn) {
      const unsigned lane = backwards ? kWarp - 1 - turn : turn;
      if (lanes[lane].waits == Waits::kFinished) continue;
      position().thread = first + lane;
      boost::context::fiber stopped = std::move(lanes[lane].fiber).resume();
      lanes[lane].fiber = std::move(stopped);
    }
    const Waits waits = lanes[0].waits;
    if (std::ranges::count(lanes, waits, &Thread::waits) != kWarp) {
      throw std::logic_error("the lanes of a warp diverge around a barrier");
    }
    if (waits != Waits::kWarp) return waits == Waits::kFinished;
  }
}

void run_block(int threads, const std::function<void()>& kernel) {
  const std::span block = std::span(machine().threads).first(threads);
  for (size_t i = 0; i < block.size(); ++i) {
    Thread& thread = block[i];
    thread = {{std::allocator_arg, BorrowedStack{machine().stacks.get() + (i + 1) * kStackBytes},
               [&](boost::context::fiber&& scheduler) {
                 thread.fiber = std::move(scheduler);
                 kernel();
                 thread.waits = Waits::kFinished;
                 return std::move(thread.fiber);
               }}};
  }
  for (bool ended = false; !ended;) {
    ended = true;
    for (int first = 0; first < threads; first += kWarp) {
      ended &= run_warp(block.subspan(first, kWarp), first);
    }
  }
}

}  // namespace

Position& position() { return machine().position; }

void run_grid(Dim3 blocks, int threads, int shared_bytes, const std::function<void()>& kernel) {
  if (threads < 1 || threads > kMostThreads || threads % kWarp != 0 ||
      std::min({blocks.x, blocks.y, blocks.z}) == 0 || std::max(blocks.y, blocks.z) > 65535) {
    throw std::logic_error("a launch is beyond a GPU's limits");
  }
  std::vector<std::byte> shared(shared_bytes);
  position() = {0, 0, static_cast<unsigned>(threads), blocks, shared.data()};
  for (unsigned i = 0; i < blocks.x * blocks.y * blocks.z; ++i) {
    position().block = {i % blocks.x, i / blocks.x % blocks.y, i / blocks.x / blocks.y};
    std::ranges::fill(shared, std::byte{0xff});
    run_block(threads, kernel);
  }
  if (!position().has_waited) throw std::logic_error("a kernel never waits for its inputs");
}

void meet_block() { wait(Waits::kBlock); }

const Offer* meet_warp(const Offer& offer) {
  const unsigned thread = position().thread.x;
  Offer* offers = machine().offers[machine().threads[thread].meetings++ % 2];
  offers[thread % kWarp] = offer;
  wait(Waits::kWarp);
  return offers;
}

}  // namespace tare::twin
