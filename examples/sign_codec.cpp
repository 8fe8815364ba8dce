// A codec of one's own, which sends one bit a value, and two ranks that average with it. Error
// feedback makes up for what each step drops. With open_mpi(), the ranks would be processes.
#include <tare/collectives.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <thread>

using namespace tare::comm;

/// A frame is the values' mean magnitude, and then their signs. Tare brings it F32 values, whatever
/// the tensor's type.
class SignCodec final : public Codec {
 public:
  [[nodiscard]] std::string_view name() const override { return "sign"; }

  [[nodiscard]] std::int64_t capacity(tare::DType /*dtype*/, std::int64_t count) const override {
    return 4 + (count + 7) / 8;
  }

  std::optional<std::int64_t> encode(const Values& values, std::span<std::byte> frame,
                                     CUstream_st* /*stream*/) override {
    const auto* x = static_cast<const float*>(values.data);
    std::ranges::fill(frame, std::byte{0});
    float magnitude = 0;  // A NaN or an infinity reaches it, and so every decoded value.
    for (std::int64_t i = 0; i < values.count; ++i) {
      magnitude += std::abs(x[i]) / static_cast<float>(values.count);
      if (x[i] < 0) frame[4 + i / 8] |= std::byte{1} << i % 8;
    }
    std::memcpy(frame.data(), &magnitude, 4);
    return capacity(values.dtype, values.count);
  }

  void decode(std::span<const std::byte> frame, const Values& values,
              CUstream_st* /*stream*/) override {
    auto* x = static_cast<float*>(values.data);
    float magnitude = 0;
    std::memcpy(&magnitude, frame.data(), 4);
    for (std::int64_t i = 0; i < values.count; ++i) {
      x[i] = (std::to_integer<int>(frame[4 + i / 8]) >> i % 8 & 1) != 0 ? -magnitude : magnitude;
    }
  }
};

void run_rank(const std::shared_ptr<Transport>& transport) {
  constexpr int kCount = 10000;
  constexpr int kSteps = 200;
  CommunicatorOptions options;
  options.codecs = {std::make_shared<SignCodec>()};
  Communicator group(transport, options);

  std::vector<float> gradient(kCount);
  std::vector<float> residual(kCount);
  float mean = 0;
  Outcome outcome;
  for (int step = 0; step < kSteps; ++step) {
    for (int i = 0; i < kCount; ++i) gradient[i] = static_cast<float>(i % 5 + group.rank());
    outcome = group.all_reduce({gradient.data(), tare::DType::kF32, kCount},
                               {"sign", Recipe::kOneShot, 0.5F, residual.data()});
    mean += gradient[1] / kSteps;
  }
  if (group.rank() == 0) {
    std::printf("the mean of 1 and 2 comes to %.1f, in %lld bytes a step instead of %d\n", mean,
                static_cast<long long>(outcome.bytes_sent), 4 * kCount);
  }
}

int main() {
  std::vector<std::jthread> ranks;
  for (const std::shared_ptr<Transport>& transport : open_threads(2)) {
    ranks.emplace_back(run_rank, transport);
  }
}
