#include "core/machine.h"

#include <fmt/format.h>
#include <gtest/gtest.h>
#include <sched.h>

#include <thread>
#include <vector>

#include "support/temp_folder.h"

namespace tare {
namespace {

/// Eight cores of two threads each, with 1,024,000 bytes available.
class Machine : public testing::Test {
 protected:
  Machine() {
    for (int cpu = 0; cpu < 16; ++cpu) {
      root.write(fmt::format("sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", cpu),
                 fmt::format("{},{}\n", cpu % 8, cpu % 8 + 8));
      cpus.push_back(cpu);
    }
    root.write("proc/meminfo", "MemTotal: 4000 kB\nMemFree: 10 kB\nMemAvailable: 1000 kB\n");
  }

  [[nodiscard]] int cores() const { return available_cores(root.path(), cpus); }
  [[nodiscard]] int64_t bytes() const { return available_host_bytes(root.path()); }

  TempFolder root;
  std::vector<int> cpus;
};

TEST_F(Machine, CountsPhysicalCoresInTheMask) {
  EXPECT_EQ(cores(), 8);
  cpus = {0, 8, 9};
  EXPECT_EQ(cores(), 2);
  cpus = {20, 21, 22};  // No topology is known for these.
  EXPECT_EQ(cores(), 3);
}

TEST_F(Machine, TakesTheTightestOfNestedV2Groups) {
  root.write("proc/self/cgroup", "0::/pod/job\n");
  root.write("proc/self/mountinfo", "30 24 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 none rw\n");
  root.write("sys/fs/cgroup/pod/job/cpu.max", "max 100000\n");
  root.write("sys/fs/cgroup/pod/job/memory.max", "max\n");
  EXPECT_EQ(cores(), 8);
  EXPECT_EQ(bytes(), 1024000);

  root.write("sys/fs/cgroup/pod/cpu.max", "350000 100000\n");
  root.write("sys/fs/cgroup/pod/memory.max", "9000\n");
  root.write("sys/fs/cgroup/pod/memory.current", "8000\n");
  root.write("sys/fs/cgroup/pod/memory.stat", "file 4000\ninactive_file 2000\nactive_file 500\n");
  EXPECT_EQ(cores(), 3);
  EXPECT_EQ(bytes(), 3500);

  root.write("sys/fs/cgroup/pod/job/cpu.max", "50000 100000\n");
  root.write("sys/fs/cgroup/pod/job/memory.high", "100\n");
  root.write("sys/fs/cgroup/pod/job/memory.current", "120\n");
  EXPECT_EQ(cores(), 1);
  EXPECT_EQ(bytes(), 0);
}

TEST_F(Machine, ReadsV1GroupsThatAContainerSeesAsTheRoot) {
  root.write("proc/self/cgroup", "5:cpuset:/\n4:cpu,cpuacct:/docker/a\n3:memory:/docker/a/b\n");
  root.write("proc/self/mountinfo",
             "31 30 0:27 /docker/a /sys/fs/cgroup/cpu ro - cgroup cgroup rw,cpu,cpuacct\n"
             "32 30 0:28 /docker/a /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n");
  root.write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  root.write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  root.write("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
  EXPECT_EQ(cores(), 8);
  EXPECT_EQ(bytes(), 1024000);

  root.write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "200000\n");
  root.write("sys/fs/cgroup/memory/b/memory.limit_in_bytes", "5000\n");
  root.write("sys/fs/cgroup/memory/b/memory.usage_in_bytes", "3000\n");
  root.write("sys/fs/cgroup/memory/b/memory.stat", "inactive_file 1\ntotal_inactive_file 700\n");
  EXPECT_EQ(cores(), 2);
  EXPECT_EQ(bytes(), 2700);
}

TEST(ThisMachine, FollowsTheAffinityMask) {
  std::thread([] {
    cpu_set_t one{};
    CPU_SET(sched_getcpu(), &one);
    ASSERT_EQ(sched_setaffinity(0, sizeof one, &one), 0);
    EXPECT_EQ(available_cores(), 1);
  }).join();
  EXPECT_GT(available_host_bytes(), 0);
}

}  // namespace
}  // namespace tare
