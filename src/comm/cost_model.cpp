#include "comm/cost_model.h"

#include <algorithm>
#include <bit>

#include "core/timing.h"

namespace tare::comm {

void fill_with_sample(dev::Device& device, const Values& values, uint64_t seed) {
  const bool is_float = is_computable(values.dtype);
  const DType dtype = is_float ? values.dtype : DType::kF32;
  std::vector<std::byte> pattern(std::min<int64_t>(round_up(values.bytes(), 4), 1 << 18));
  with_type(dtype, [&]<class T>(T) {
    for (size_t i = 0; i < pattern.size() / sizeof(T); ++i) {
      const uint64_t bits = mix_bits(seed << 32 | i);
      const auto part = [&](int index) { return static_cast<int16_t>(bits >> 16 * index); };
      // A sum of four uniform numbers is nearly normal. The scale changes from row to row.
      const auto normal = static_cast<float>(part(0) + part(1) + part(2) + part(3));
      const T value = narrow<T>(normal * 1e-7F * static_cast<float>(1 << i / 1024 % 5));
      memcpy(&pattern[i * sizeof value], &value, sizeof value);
    }
  });
  for (int64_t first = 0; first < values.bytes(); first += std::ssize(pattern)) {
    device.copy(static_cast<std::byte*>(values.data) + first, pattern.data(),
                std::min(std::ssize(pattern), values.bytes() - first));
  }
  device.synchronize();
}

CostModel::CostModel(Wire& wire, dev::Device& device, Algorithms& algorithms)
    : wire_(wire),
      device_(device),
      algorithms_(algorithms),
      largest_trial_(device.is_gpu() ? 64 << 20 : 4 << 20) {}

CostModel::Kind CostModel::kind_of(const Call& call, int64_t count,
                                   std::span<const Plan> plans) const {
  const int64_t bytes = std::min(count * bits_of(call.in.dtype) / 8, largest_trial_);
  Kind kind{call.operation,
            call.in.dtype,
            call.operation == Operation::kAllToAll && call.is_uneven(),
            static_cast<int>(std::bit_width(static_cast<uint64_t>(bytes))),
            call.is_pairwise() ? call.root : 0,
            plans.back().codec,
            0};
  for (const Plan& plan : plans) {
    kind.choices |= 1 << (2 * static_cast<int>(plan.recipe) + (plan.codec != nullptr ? 1 : 0));
  }
  return kind;
}

CostModel::Row* CostModel::find(const Kind& kind) {
  const auto found = rows_.find(kind);
  return found == rows_.end() || found->second.is_doubted ? nullptr : &found->second;
}

/// Adds the plans that differ only in whether the first message shares the header's.
std::vector<Plan> CostModel::with_other_envelopes(std::span<const Plan> plans,
                                                  int64_t bytes) const {
  std::vector<Plan> all(plans.begin(), plans.end());
  if (device_.is_gpu() || !wire_.traits().short_messages || bytes > 2 * kMostCarried) return all;
  for (const Plan& plan : plans) {
    if (plan.codec != nullptr || plan.recipe == Recipe::kNative) continue;
    if (bytes > kUsuallyCarried) all.push_back({plan.recipe, nullptr, kMostCarried});
    if (bytes > 2048 && bytes <= 2 * kUsuallyCarried) all.push_back({plan.recipe, nullptr, 0});
  }
  return all;
}

const Plan& CostModel::measure(const Kind& kind, const Call& call, const Header& header,
                               int64_t count, std::span<const Plan> given,
                               std::span<const int> ranks) {
  const int64_t size = std::ssize(ranks);
  const int64_t whole = round_up(std::min(count, largest_trial_ * 8 / bits_of(kind.dtype)), size);
  const Values first = inputs_.reserve(device_, kind.dtype, whole);
  const Values second = outputs_.reserve(device_, kind.dtype, whole);
  Call trial{kind.operation, first, first, {}, {}, call.root, call.scale == 1 ? 1 : 0.5F};
  if (kind.operation == Operation::kAllToAll) trial.out = second;
  if (kind.operation == Operation::kReduceScatter) trial.out = second.slice(0, whole / size);
  if (kind.operation == Operation::kAllGather) {
    trial.in = first.slice(0, whole / size);
    trial.out = second;
  }
  fill_with_sample(device_, trial.in, wire_.rank());

  const std::vector<Plan> plans = with_other_envelopes(given, first.bytes());
  const int64_t batch = std::clamp<int64_t>((2 << 20) / first.bytes(), 1, 32);
  int64_t runs = 0;
  const auto time = [&](const Plan& plan) {
    const double own = seconds_of([&] {
      for (int64_t run = 0; run < batch; ++run) {
        wire_.begin(header, ranks);
        algorithms_.run(trial, plan);
      }
    });
    runs += batch;
    return std::ranges::max(wire_.share(own, ranks));
  };
  // The first round is not counted: it commits memory, and spends the burst of a shaped link.
  for (const Plan& plan : plans) time(plan);
  constexpr int kMostRounds = 9;
  constexpr double kSecondsForAPlan = 0.02;
  constexpr double kHopeless = 1.3;
  std::vector<Timings> times(plans.size());
  std::vector<double> seconds(plans.size());
  for (int round = 0; round < kMostRounds; ++round) {
    const double best = std::ranges::min(seconds);
    if (round >= 2 && round * best > kSecondsForAPlan) break;
    for (size_t i = 0; i < plans.size(); ++i) {
      if (round >= 2 && times[i].least() > kHopeless * best) continue;
      times[i].add(time(plans[i]));
      seconds[i] = times[i].typical();
    }
  }

  constexpr int kLeastPatience = 32;
  constexpr int kMostPatience = 512;
  const Plan& fastest = plans[first_about_quickest(seconds)];
  Row& row = rows_[kind];
  row.patience = std::clamp(2 * row.patience, kLeastPatience, kMostPatience);
  row.values_left = static_cast<double>(row.patience * runs) * static_cast<double>(whole);
  row.is_doubted = false;
  return row.fastest = fastest;
}

}  // namespace tare::comm
