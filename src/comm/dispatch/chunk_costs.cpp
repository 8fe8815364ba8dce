#include "comm/dispatch/chunk_costs.h"

#include <algorithm>
#include <cmath>
#include <vector>

namespace tare::comm {
namespace {

/// Two sizes make a line. Each comes twice, since a first time commits memory and measures codecs.
constexpr std::array kFirstChoices = {8, 2, 8, 2};
constexpr int kTripsBetweenProbes = 32;
constexpr size_t kSamplesKept = 5;

}  // namespace

double trip_seconds(const StageSeconds& seconds, int chunks) {
  // When each thread is next free, and when the last chunk had arrived and the one before returned.
  double caller = 0;
  double sender = 0;
  double arrived = 0;
  double returned = 0;
  for (int step = 0; step < chunks + 2; ++step) {
    const double arrived_before = arrived;
    const double returned_before = returned;
    if (step < chunks) {
      caller += seconds[kPack];
      arrived = sender = std::max(sender, caller) + seconds[kMove];
    }
    if (step >= 1 && step <= chunks) {
      caller = std::max(caller, arrived_before) + seconds[kWork];
      returned = sender = std::max(sender, caller) + seconds[kMove];
    }
    if (step >= 2) caller = std::max(caller, returned_before) + seconds[kUnpack];
  }
  return caller;
}

void ChunkCosts::add(double chunk_load, const StageSeconds& seconds) {
  std::deque<Sample>& samples = latest_[std::ilogb(chunk_load)];
  if (samples.size() == kSamplesKept) samples.pop_front();
  samples.push_back({chunk_load, seconds});
  ++trips_;
}

CostLine ChunkCosts::fit(int stage) const {
  std::vector<CostLine::Point> points;
  for (const auto& [size, samples] : latest_) {
    const auto one =
        typical_of(samples, [&](const Sample& s) { return s.seconds[stage] / s.load; });
    points.push_back({one.load, one.seconds[stage]});
  }
  return CostLine::fit(points);
}

int ChunkCosts::choose(double load, int most) const {
  if (trips_ < std::ssize(kFirstChoices)) return std::min(kFirstChoices[trips_], most);
  std::array<CostLine, kTripStages> lines;
  for (int stage = 0; stage < kTripStages; ++stage) lines[stage] = fit(stage);
  std::vector<double> totals;
  for (int chunks = 1; chunks <= most; ++chunks) {
    StageSeconds seconds;
    std::ranges::transform(lines, seconds.begin(),
                           [&](const CostLine& line) { return line.at(load / chunks); });
    totals.push_back(trip_seconds(seconds, chunks));
  }
  const int best = first_about_quickest(totals) + 1;
  // Otherwise a size that was once disturbed would never be measured again.
  if (trips_ % kTripsBetweenProbes != 0) return best;
  return std::clamp(trips_ / kTripsBetweenProbes % 2 == 1 ? 2 * best : best / 2, 1, most);
}

}  // namespace tare::comm
