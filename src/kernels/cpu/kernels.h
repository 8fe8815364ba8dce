// The CPU's kernels. Each picks the best SIMD target for this processor when it is called.
#pragma once

#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "core/thread_pool.h"
#include "kernels/backend.h"

namespace tare::cpu {

/// The threads, and scratch memory for each.
class Workers {
 public:
  explicit Workers(int threads) : pool(threads), scratch_(threads + 1) {}

  void borrow(int threads, const ThreadPool::Team& team) {
    pool.borrow(threads, team);
    scratch_.resize(threads + 1);
  }

  /// At least `floats` floats that are this worker's alone, aligned for any vector.
  float* scratch(int worker, int64_t floats) {
    Buffer& buffer = scratch_[worker];
    if (buffer.bytes() < 4 * floats) buffer = allocate_host(8 * floats);
    return buffer.as<float>();
  }

  /// The same for all workers together. Ask between jobs.
  float* shared_scratch(int64_t floats) { return scratch(pool.threads(), floats); }

  ThreadPool pool;
  HostArena weights;

 private:
  std::vector<Buffer> scratch_;
};

std::unique_ptr<PackedMatrix> pack(Workers& workers, const TensorSource& source, Weights weights);
void elementwise(Workers& workers, const ElementwiseCall& call);
void rotations(Workers& workers, const RotationsCall& call);
void groups(Workers& workers, std::span<const GroupsCall> calls);
void encode(Workers& workers, const EncodeCall& call);
void attention(Workers& workers, const AttentionCall& call);
void delta(Workers& workers, const DeltaCall& call);
void sample(Workers& workers, const SampleCall& call);
/// Adds up the words, of which there are many megabytes, in several streams at once.
uint32_t read_through(Workers& workers, std::span<const std::byte> memory, bool prefetching);
/// "AVX2".
std::string_view simd_target();

std::unique_ptr<Backend> make_backend(int threads);

}  // namespace tare::cpu
