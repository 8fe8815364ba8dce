#include "core/thread_pool.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <set>

#include "tare/error.h"

namespace tare {
namespace {

TEST(ThreadPools, RunEachTaskOnce) {
  for (const int threads : {1, 2, 7}) {
    ThreadPool pool(threads);
    for (int job = 0; job < 2000; ++job) {
      std::vector<int> runs(job % 23);
      pool.run(job % 23, [&](int index, int worker) { runs[index] += worker < threads ? 1 : 2; });
      ASSERT_EQ(std::ranges::count(runs, 1), job % 23);
    }
  }
}

TEST(ThreadPools, WakeWorkersThatHaveGoneToSleep) {
  ThreadPool pool(3);
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  std::atomic<int> arrived = 0;
  std::vector<int> workers(3);
  pool.run(3, [&](int index, int worker) {
    workers[index] = worker;
    for (++arrived; arrived < 3;) std::this_thread::yield();
  });
  EXPECT_EQ(std::set(workers.begin(), workers.end()).size(), 3);
}

TEST(ThreadPools, PassOnAnExceptionAndCarryOn) {
  ThreadPool pool(3);
  EXPECT_THROW(pool.run(100, [](int, int) { throw Error("no"); }), Error);
  std::atomic<int> runs = 0;
  pool.run(100, [&](int, int) { ++runs; });
  EXPECT_EQ(runs, 100);
}

}  // namespace
}  // namespace tare
