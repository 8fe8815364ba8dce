// Wall-clock times, for benchmarks.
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

}  // namespace tare
