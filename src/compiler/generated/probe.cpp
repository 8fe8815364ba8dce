#include "tare/probe.h"

#include <numeric>
#include <random>

#include "compiler/generated/source.h"
#include "core/timing.h"
#include "device/cuda.h"
#include "device/figures.h"

namespace tare {
namespace {

class Prober {
 public:
  explicit Prober(dev::Device& device)
      : device_(device),
        target_(gen::target_for(device.kind())),
        tasks_(device.is_gpu() ? 32 * static_cast<dev::Cuda&>(device).gpu.multiprocessors
                               : device.threads()),
        kernel_(dev::load_kernels(
            device, {gen::Source{gen::prelude::probe, target_.lanes(4)}.whole(target_)})[0]) {}

  double flops() {
    constexpr int kChains = 12;
    const Buffer zeros = device_.allocate(tasks_ * kLine);
    return 2.0 * kChains * target_.lanes(4) * tasks_ /
           seconds_a_round(kMultiply, tasks_, zeros, kLine);
  }

  double launch_seconds() {
    constexpr int kLaunches = 100;
    const Buffer zeros = device_.allocate(tasks_ * kLine);
    return least_seconds(5,
                         [&] {
                           for (int i = 0; i < kLaunches; ++i)
                             launch(kChase, tasks_, zeros, kLine, 0);
                           device_.synchronize();
                         }) /
           kLaunches;
  }

  MemoryLevel level(int64_t bytes) {
    const int64_t each = device_.is_gpu() ? round_up(bytes / tasks_ + 1, 1024) : bytes;
    const Buffer memory = device_.allocate(tasks_ * each);
    // Pages that were never written would all be one page of zeros.
    std::vector<int64_t> words(memory.bytes() / 8);
    device_.upload(memory.as(), std::as_bytes(std::span(words)));
    const double reading = seconds_a_round(kRead, tasks_, memory, each);

    // The lines make one cycle, in an order that no prefetcher can guess.
    std::vector<int64_t> lines(bytes / kLine);
    std::iota(lines.begin(), lines.end(), 0);
    std::ranges::shuffle(lines, std::minstd_rand(1));
    for (size_t i = 0; i < lines.size(); ++i)
      words[lines[i] * kLine / 8] = lines[(i + 1) % lines.size()] * kLine;
    device_.upload(memory.as(), std::as_bytes(std::span(words)));
    const int64_t least_rounds =
        std::min<int64_t>(std::ssize(lines), device_.is_gpu() ? 1 << 16 : 1 << 20);
    return {bytes, static_cast<double>(memory.bytes()) / reading,
            seconds_a_round(kChase, 1, memory, bytes, least_rounds)};
  }

 private:
  enum Work : uint8_t { kChase, kMultiply, kRead };
  static constexpr int64_t kLine = 128;

  void launch(Work work, int64_t tasks, const Buffer& memory, int64_t each, int64_t rounds) {
    kernel_(
        device_,
        std::array<int64_t, 5>{tasks, work, rounds, reinterpret_cast<int64_t>(memory.as()), each},
        0);
  }

  double seconds_a_round(Work work, int64_t tasks, const Buffer& memory, int64_t each,
                         int64_t rounds = 1) {
    const auto run = [&] {
      launch(work, tasks, memory, each, rounds);
      device_.synchronize();
    };
    while (least_seconds(2, run) < 5e-3) rounds *= 4;
    return least_seconds(2, run) / static_cast<double>(rounds);
  }

  dev::Device& device_;
  gen::Target target_;
  int64_t tasks_;
  dev::GeneratedKernel kernel_;
};

}  // namespace

DeviceFigures probe(const DeviceOptions& options) {
  auto [device, notes] = dev::open(options);
  DeviceFigures figures{device->description(), std::move(notes), device->read_bandwidth()};
  try {
    Prober prober(*device);
    figures.flops = prober.flops();
    figures.launch_seconds = prober.launch_seconds();
    const int64_t room = device->available_bytes() / 4 / (device->is_gpu() ? 1 : device->threads());
    for (int64_t bytes = 16 << 10;
         bytes <= std::min({8 * device->costs().cache_bytes, room, int64_t{256} << 20});
         bytes *= 4) {
      figures.levels.push_back(prober.level(bytes));
    }
  } catch (const Error& why) {
    if (why.kind() != ErrorKind::kSystem) throw;
    figures.notes.emplace_back(why.what());
  }
  dev::save_figures(*device, {figures.read_bytes_per_second, figures.flops});
  return figures;
}

}  // namespace tare
