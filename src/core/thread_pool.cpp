#include "core/thread_pool.h"

#include <hwy/cache_control.h>

#include <chrono>
#include <new>
#include <system_error>
#include <utility>

#include "core/error.h"

namespace tare {
namespace {

// Longer than any gap within a step or between two, and short enough for an idle process to rest.
constexpr std::chrono::milliseconds kPatience{1};
constexpr int kMostClaimed = 16;

/// Spins for a few microseconds at most, and then lets any thread that needs this core have it.
template <class Ready>
bool poll(const Ready& ready) {
  for (int i = 0; i < 256; ++i) {
    if (ready()) return true;
    hwy::Pause();
  }
  std::this_thread::yield();
  return false;
}

}  // namespace

ThreadPool::ThreadPool(int threads) : shares_(threads) {
  try {
    for (int worker = 1; worker < threads; ++worker) {
      workers_.emplace_back([this, worker] { serve(worker); });
    }
  } catch (const std::system_error& error) {
    stop();
    fail(ErrorKind::kSystem, "cannot start {} threads: {}", threads, error.what());
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  if (!process_.is_current()) {
    // Their handles are not this process's to join or detach.
    for (std::thread& worker : workers_) new (&worker) std::thread;
    return;
  }
  stopping_ = true;
  ++epoch_;
  epoch_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::borrow(int threads, Team team) {
  if (threads != this->threads()) shares_ = std::vector<Share>(threads);
  team_ = std::move(team);
}

void ThreadPool::run(int count, const void* task, Invoke invoke) {
  if (count <= 1 || threads() <= 1 || !(team_ || process_.is_current())) {
    for (int index = 0; index < count; ++index) invoke(task, index, 0);
    return;
  }
  const auto boundary = [&](int64_t worker) {
    return static_cast<int>((worker * count + threads() - 1) / threads());
  };
  for (int worker = 0; worker < threads(); ++worker) {
    shares_[worker].next.store(boundary(worker), std::memory_order_relaxed);
    shares_[worker].end = boundary(worker + 1);
  }
  task_ = task;
  invoke_ = invoke;
  if (team_) {
    team_(threads(), [this](int worker) { work(worker); });
  } else {
    ++epoch_;
    if (asleep_ > 0) epoch_.notify_all();
    work(0);
    ++epoch_;
    while (!poll([&] { return joined_ == 0; })) continue;
  }
  if (failed_) {
    failed_ = false;
    std::rethrow_exception(std::exchange(failure_, nullptr));
  }
}

void ThreadPool::work(int worker) {
  try {
    for (int turn = 0; turn < threads(); ++turn) {
      Share& share = shares_[(worker + turn) % threads()];
      while (!failed_) {
        const int left = share.end - share.next.load(std::memory_order_relaxed);
        if (left <= 0) break;
        // A claim waits for the last task's stores, so it takes several while many are left.
        const int claimed = std::clamp(left / 4, 1, kMostClaimed);
        const int first = share.next.fetch_add(claimed, std::memory_order_relaxed);
        for (int index = first; index < std::min(first + claimed, share.end) && !failed_; ++index) {
          invoke_(task_, index, worker);
        }
      }
    }
  } catch (...) {
    if (!failed_.exchange(true)) failure_ = std::current_exception();
  }
}

void ThreadPool::serve(int worker) {
  for (uint32_t seen = 0;;) {
    const auto deadline = std::chrono::steady_clock::now() + kPatience;
    while (!poll([&] { return epoch_ != seen; })) {
      if (std::chrono::steady_clock::now() < deadline) continue;
      ++asleep_;
      epoch_.wait(seen);
      --asleep_;
    }
    seen = epoch_;
    if (stopping_) return;
    if (seen % 2 == 0) continue;
    // Either run() sees this worker join, or the worker sees that the job has closed.
    ++joined_;
    if (epoch_ == seen) work(worker);
    --joined_;
  }
}

}  // namespace tare
