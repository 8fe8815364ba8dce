#include "kernels/matmul/offload.h"

#include <algorithm>

#include "core/timing.h"
#include "device/figures.h"
#include "kernels/matmul/cuda/finish.h"
#include "kernels/matmul/cuda/offload/split_matrix.h"
#include "kernels/matmul/matmul.h"

namespace tare::cuda {
namespace {

class HostOffload final : public Offload {
 public:
  HostOffload(dev::Cuda& device, int host_threads)
      : device_(device),
        gpu_(device.gpu),
        partners_{device, std::make_unique<dev::Cpu>(host_threads)} {}

  [[nodiscard]] const dev::Device& host() const override { return *partners_.host; }
  [[nodiscard]] bool streams() const override { return !device_.is_batch_invariant(); }

  Speeds measure() override {
    return {.gpu = dev::known_read_bandwidth(device_),
            .host = dev::known_read_bandwidth(*partners_.host),
            .link = link_bandwidth(),
            .round_trip = round_trip_seconds()};
  }

  void reserve(const Staging& staging) override {
    partners_.streamer.emplace(partners_.device, staging);
  }

  std::unique_ptr<PackedMatrix> pack(const TensorSource& source, Weights weights,
                                     Split split) override {
    require_matrix(source);
    return pack_split(partners_, source, weights, split);
  }

 private:
  double link_bandwidth() {
    const Buffer to = gpu_.allocate(std::min<int64_t>(32 << 20, gpu_.free_bytes() / 2));
    const Buffer from = gpu_.allocate_pinned(to.bytes());
    return static_cast<double>(to.bytes()) / least_seconds(5, [&] {
             gpu_.copy(to.as(), from.as(), to.bytes());
             gpu_.synchronize();
           });
  }

  /// What a split matmul does, less the arithmetic.
  double round_trip_seconds() {
    constexpr int kTrips = 16;
    const Buffer memory = gpu_.allocate(kRowAlignment * sizeof(float));
    const Rows row{memory.as(), DType::kF32, 1, kRowAlignment, kRowAlignment};
    const MatmulArguments call{.x = row, .out = row};
    const double seconds = least_seconds(5, [&] {
      for (int trip = 0; trip < kTrips; ++trip) {
        const MatmulArguments sent = partners_.relay.send(call, row.width);
        partners_.relay.wait();
        finish_products(gpu_, call, sent.x, 0);
      }
      gpu_.synchronize();
    });
    return seconds / kTrips;
  }

  dev::Device& device_;
  Gpu& gpu_;
  Partners partners_;
};

}  // namespace

std::unique_ptr<Offload> make_offload(dev::Cuda& device, int host_threads) {
  return std::make_unique<HostOffload>(device, host_threads);
}

}  // namespace tare::cuda
