// Wall-clock times, and what the tuner and the cost models make of them.
#pragma once

#include <algorithm>
#include <chrono>
#include <vector>

namespace tare {

template <class Work>
double seconds_of(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

/// The best of several runs: what the machine can do when nothing gets in its way.
template <class Work>
double least_seconds(int runs, const Work& work) {
  double least = seconds_of(work);
  for (int run = 1; run < runs; ++run) least = std::min(least, seconds_of(work));
  return least;
}

inline double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[values.size() / 2] + values[(values.size() - 1) / 2]) / 2;
}

/// The median, or the quicker of two in the middle: a delay is likelier than luck.
template <class Samples, class Pace = std::identity>
auto typical_of(Samples samples, Pace pace = {}) {
  const auto middle = samples.begin() + (std::ssize(samples) - 1) / 2;
  std::ranges::nth_element(samples, middle, {}, pace);
  return *middle;
}

/// Repeated times of one piece of work.
class Timings {
 public:
  void add(double seconds) { all_.push_back(seconds); }
  [[nodiscard]] double least() const { return std::ranges::min(all_); }
  [[nodiscard]] double typical() const { return typical_of(all_); }
  /// Whether it was the quicker of the two in every round.
  [[nodiscard]] bool always_beats(const Timings& other) const {
    return std::ranges::equal(all_, other.all_, std::less());
  }

 private:
  std::vector<double> all_;
};

/// The index of the first time that is within noise of the least.
inline int first_about_quickest(const std::vector<double>& seconds) {
  const double good_enough = 1.02 * std::ranges::min(seconds);
  const auto first = std::ranges::find_if(seconds, [&](double s) { return s <= good_enough; });
  return static_cast<int>(first - seconds.begin());
}

/// The seconds that a load takes, in any unit of size.
struct CostLine {
  struct Point {
    double load;
    double seconds;
  };

  double fixed = 0;
  double slope = 0;

  [[nodiscard]] double at(double load) const { return fixed + slope * load; }
  /// Least squares of the relative errors, with neither term negative.
  static CostLine fit(const std::vector<Point>& points);
};

}  // namespace tare
