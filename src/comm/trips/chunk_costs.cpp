#include "comm/trips/chunk_costs.h"

#include <algorithm>
#include <cmath>
#include <vector>

namespace tare::comm {
namespace {

/// Two sizes make a line. Each comes twice, since a first time commits memory and measures codecs.
constexpr std::array kFirstChoices = {8, 2, 8, 2};
constexpr int kTripsBetweenProbes = 32;
constexpr size_t kSamplesKept = 5;
constexpr double kAboutEqual = 1.02;

}  // namespace

double trip_seconds(const StageSeconds& seconds, int chunks) {
  // When each thread is next free, and when the last chunk had arrived and the one before returned.
  double caller = 0;
  double courier = 0;
  double arrived = 0;
  double returned = 0;
  for (int step = 0; step < chunks + 2; ++step) {
    const double arrived_before = arrived;
    const double returned_before = returned;
    if (step < chunks) {
      caller += seconds[kPack];
      arrived = courier = std::max(courier, caller) + seconds[kMove];
    }
    if (step >= 1 && step <= chunks) {
      caller = std::max(caller, arrived_before) + seconds[kWork];
      returned = courier = std::max(courier, caller) + seconds[kMove];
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

/// Least squares of the relative errors, through the median sample of each size.
ChunkCosts::Line ChunkCosts::fit(int stage) const {
  // The line should make u * fixed + v * slope equal to 1, for u = 1 / time and v = load / time.
  double u_sum = 0;
  double v_sum = 0;
  double uu = 0;
  double uv = 0;
  double vv = 0;
  for (auto [size, samples] : latest_) {
    // Of two in the middle, the faster: a delay is likelier than luck.
    const auto middle = samples.begin() + (std::ssize(samples) - 1) / 2;
    std::ranges::nth_element(samples, middle, {},
                             [&](const Sample& s) { return s.seconds[stage] / s.load; });
    const double u = 1 / std::max(middle->seconds[stage], 1e-9);
    const double v = middle->load * u;
    u_sum += u;
    v_sum += v;
    uu += u * u;
    uv += u * v;
    vv += v * v;
  }
  const double determinant = uu * vv - uv * uv;
  if (determinant < 1e-4 * uu * vv) return {u_sum / uu / 2, v_sum / vv / 2};  // Only one size.
  const Line line{(u_sum * vv - v_sum * uv) / determinant, (v_sum * uu - u_sum * uv) / determinant};
  if (line.fixed < 0) return {0, v_sum / vv};
  if (line.slope < 0) return {u_sum / uu, 0};
  return line;
}

int ChunkCosts::choose(double load, int most) const {
  if (trips_ < std::ssize(kFirstChoices)) return std::min(kFirstChoices[trips_], most);
  std::array<Line, kTripStages> lines;
  for (int stage = 0; stage < kTripStages; ++stage) lines[stage] = fit(stage);
  std::vector<double> totals;
  for (int chunks = 1; chunks <= most; ++chunks) {
    StageSeconds seconds;
    std::ranges::transform(lines, seconds.begin(), [&](const Line& line) {
      return line.fixed + line.slope * load / chunks;
    });
    totals.push_back(trip_seconds(seconds, chunks));
  }
  const double good_enough = kAboutEqual * std::ranges::min(totals);
  const auto fewest = std::ranges::find_if(totals, [&](double t) { return t <= good_enough; });
  const int best = static_cast<int>(fewest - totals.begin()) + 1;
  // Otherwise a size that was once disturbed would never be measured again.
  if (trips_ % kTripsBetweenProbes != 0) return best;
  return std::clamp(trips_ / kTripsBetweenProbes % 2 == 1 ? 2 * best : best / 2, 1, most);
}

}  // namespace tare::comm
