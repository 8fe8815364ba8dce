// A device: its memory, and the threads or the stream that its kernels run on.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/buffer.h"
#include "tare/device.h"

namespace tare::dev {

/// No device asks for pieces of fewer rows.
constexpr int kLeastRows = 128;

/// What a planner needs to know of a device.
struct Costs {
  /// The bytes that the device could have read in the time that one more launch takes.
  int64_t launch_bytes;
  /// A matmul's prologue is computed this many times: once in each core or multiprocessor.
  int prologue_copies;
  int64_t prologue_bytes;  ///< The room for its result there.
  int64_t cache_bytes;     ///< Of the last level.
  /// The rows that a launch needs to repay decoding its weights, and those past which it gains
  /// nothing.
  int least_rows;
  int most_rows;
};

/// Kernels and copies run in the order of the calls, perhaps after a call returns. One thread at a
/// time may use a device. It is either a Cpu or a Cuda.
class Device {
 public:
  virtual ~Device() = default;

  [[nodiscard]] virtual tare::Device kind() const = 0;
  [[nodiscard]] bool is_gpu() const { return kind() == tare::Device::kCuda; }
  /// "AVX2, 8 threads" or "NVIDIA H100 80GB HBM3".
  [[nodiscard]] virtual std::string description() const = 0;
  /// Tells it from any device on which kernels would take other times.
  [[nodiscard]] virtual std::string model() const { return description(); }
  [[nodiscard]] virtual int threads() const = 0;
  [[nodiscard]] virtual Costs costs() const = 0;
  /// The type in which activations meet weights or a cache of type `stored`.
  [[nodiscard]] DType operand_type(DType stored) const { return is_gpu() ? stored : DType::kF32; }
  /// Whether kernels give a row the same bits however many rows they are given, and in any role.
  [[nodiscard]] virtual bool is_batch_invariant() const { return true; }

  [[nodiscard]] virtual int64_t available_bytes() const = 0;
  /// About how many bytes the kernels will take for their own use, in launches on at most so many
  /// rows, whose largest result has so many values.
  [[nodiscard]] virtual int64_t scratch_bytes(int rows, int64_t values) const = 0;
  /// Measures the bytes a second that a plain read of far more than the caches hold reaches.
  virtual double read_bandwidth() = 0;

  /// Has a device from `open_borrowing` send its further work to those threads or that stream.
  virtual void borrow(const Executor& executor) = 0;

  /// Zeroed memory, which must not outlive the device.
  virtual Buffer allocate(int64_t bytes) = 0;
  /// Host memory from which the device copies at full speed.
  virtual Buffer allocate_pinned(int64_t bytes) = 0;
  /// Queues a copy, of which either side may be on the host.
  virtual void copy(void* to, const void* from, int64_t bytes) = 0;
  /// Waits for all earlier calls.
  virtual void synchronize() = 0;
  /// `from` may be reused as soon as this returns, unless it is pinned.
  void upload(void* to, std::span<const std::byte> from) {
    copy(to, from.data(), std::ssize(from));
  }
  /// Waits for all earlier calls.
  void download(std::span<std::byte> to, const void* from) {
    copy(to.data(), from, std::ssize(to));
    synchronize();
  }
  /// An upload of a few bytes that does not wait for earlier calls, as one of pageable memory may.
  virtual void upload_async(void* to, std::span<const std::byte> from) { upload(to, from); }
  /// The function that it returns waits for the copy, and fills `to`. Two may be outstanding.
  virtual std::function<void()> download_async(std::span<std::byte> to, const void* from) {
    download(to, from);
    return [] {};
  }

  /// Returns a function with the effect of `launches`, which calls only kernels, and has been run
  /// once before. On a GPU it replays a CUDA graph.
  virtual std::function<void()> record(std::function<void()> launches) { return launches; }
};

struct Opened {
  std::unique_ptr<Device> device;
  /// Lines for the user, such as why a GPU that is present goes unused.
  std::vector<std::string> notes;
};

/// A device with threads, a stream and memory of its own. Throws if the options ask for a GPU and
/// none can be used.
Opened open(DeviceOptions options);
inline Opened open_batch_invariant(DeviceOptions options) {
  options.deterministic = true;
  return open(options);
}

/// The CPU or the calling thread's current GPU, inside another framework: see Device::borrow. With
/// an allocator, the memory for weights is that framework's too.
std::unique_ptr<Device> open_borrowing(tare::Device kind, Allocator allocator = {});

}  // namespace tare::dev
