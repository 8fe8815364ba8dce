#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "tare/planners.h"

namespace tare::train {

RankBalancer::RankBalancer(int ranks) {
  if (ranks < 1) fail("expected at least one rank, not {}", ranks);
  work_.resize(ranks);
  seconds_.resize(ranks);
}

void RankBalancer::observe(std::span<const double> work, std::span<const double> seconds) {
  constexpr double kFading = 0.7;
  if (work.size() != work_.size() || seconds.size() != work_.size()) {
    fail("expected the work and the time of each of {} ranks", work_.size());
  }
  for (size_t rank = 0; rank < work_.size(); ++rank) {
    if (!(work[rank] > 0 && seconds[rank] > 0)) continue;
    work_[rank] = kFading * work_[rank] + work[rank];
    seconds_[rank] = kFading * seconds_[rank] + seconds[rank];
  }
}

std::vector<int> RankBalancer::assign(std::span<const double> work) const {
  const int ranks = static_cast<int>(work_.size());
  if (std::ssize(work) < ranks) fail("{} ranks cannot share {} microbatches", ranks, work.size());
  for (const double amount : work) {
    if (!(amount > 0 && std::isfinite(amount))) fail("work must be positive, not {}", amount);
  }
  std::vector<double> paces(ranks, 1);
  if (std::ranges::count(work_, 0) == 0) {
    std::ranges::transform(seconds_, work_, paces.begin(), std::divides());
  }
  std::vector<int> order(work.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int index) { return work[index]; });

  // The largest first, each to the rank that would end it soonest.
  std::vector<int> owners(work.size());
  std::vector<double> done(ranks);
  int64_t idle = ranks;
  for (int64_t left = std::ssize(work); const int index : order) {
    const bool is_for_idle = left-- == idle;
    int best = -1;
    const auto end_on = [&](int rank) { return (done[rank] + work[index]) * paces[rank]; };
    for (int rank = 0; rank < ranks; ++rank) {
      if (is_for_idle && done[rank] > 0) continue;
      if (best < 0 || end_on(rank) < end_on(best)) best = rank;
    }
    idle -= done[best] == 0 ? 1 : 0;
    done[best] += work[index];
    owners[index] = best;
  }
  return owners;
}

}  // namespace tare::train
