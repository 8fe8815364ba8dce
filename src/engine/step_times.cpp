#include "engine/step_times.h"

#include <algorithm>
#include <cmath>

namespace tare {
namespace {

/// The first steps of a size commit memory or record a CUDA graph, so the least of them counts.
constexpr int kFirstSamples = 3;
constexpr int kSamplesToKnow = 2;
/// After so many steps of other sizes, a time is measured afresh: contexts will have changed.
constexpr int kLifetime = 512;
/// The guess at what twice the rows add to a step.
constexpr double kHopedGrowth = 0.2;

}  // namespace

void StepTimes::record(int rows, double seconds) {
  seconds = std::max(seconds, 1e-9);
  Entry& entry = entries_[rows];
  if (steps_ - entry.last_step > kLifetime) entry.samples = 0;
  if (entry.samples < kFirstSamples) {
    entry.seconds = entry.samples++ == 0 ? seconds : std::min(entry.seconds, seconds);
  } else {
    // A step that was interrupted moves the estimate only a little.
    const double change = std::pow(std::clamp(seconds / entry.seconds, 0.5, 2.0), 0.25);
    if (entry.last_step == steps_) {
      // Between two steps of one size, what has changed is the machine or the context.
      for (auto& [size, each] : entries_) each.seconds *= change;
    } else {
      entry.seconds *= change;
    }
  }
  entry.last_step = ++steps_;
}

std::vector<double> StepTimes::from(int rows, int more) const {
  auto below = entries_.find(rows);
  if (below == entries_.end() || !is_known(below->second)) return {};
  std::vector<double> times = {below->second.seconds};
  for (auto above = below; std::ssize(times) <= more; below = above) {
    above = std::find_if(std::next(below), entries_.end(),
                         [&](const auto& each) { return is_known(each.second); });
    const bool is_last = above == entries_.end();
    const double slope =
        is_last ? below->second.seconds * kHopedGrowth / below->first
                : (above->second.seconds - below->second.seconds) / (above->first - below->first);
    const int end = is_last ? rows + more : std::min(rows + more, above->first);
    for (int size = below->first + 1; size <= end; ++size) {
      // More rows are never quicker, whatever noise says.
      times.push_back(
          std::max(times.back(), below->second.seconds + slope * (size - below->first)));
    }
  }
  return times;
}

bool StepTimes::is_known(const Entry& entry) const {
  return entry.samples >= kSamplesToKnow && steps_ - entry.last_step <= kLifetime;
}

}  // namespace tare
