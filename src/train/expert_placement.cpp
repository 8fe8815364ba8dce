#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "tare/planners.h"
#include "tare/round_trip.h"

namespace tare::train {

std::vector<int> place_experts(std::span<const double> loads, std::vector<int> placement, int ranks,
                               double tolerance) {
  const int experts = static_cast<int>(loads.size());
  std::vector<int> every(experts);
  std::iota(every.begin(), every.end(), 0);
  if (ranks < 1 || !std::ranges::is_permutation(placement, every)) {
    fail("expected ranks, and a placement with each of {} experts once", experts);
  }
  if (!(tolerance >= 0)) fail("the tolerance cannot be {}", tolerance);
  const auto first_slot = [&](int rank) {
    return static_cast<int>(comm::first_station(rank, ranks, experts));
  };
  std::vector<int> rank_of(experts);
  std::vector<double> totals(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    for (int slot = first_slot(rank); slot < first_slot(rank + 1); ++slot) {
      rank_of[slot] = rank;
      totals[rank] += loads[placement[slot]];
    }
  }
  const double enough = (1 + tolerance) * std::reduce(totals.begin(), totals.end()) / ranks;

  for (int swaps = 0; swaps < experts; ++swaps) {
    const int busiest = static_cast<int>(std::ranges::max_element(totals) - totals.begin());
    if (totals[busiest] <= enough) break;
    double least_peak = totals[busiest];
    std::optional<std::pair<int, int>> best;
    for (int from = first_slot(busiest); from < first_slot(busiest + 1); ++from) {
      for (int to = 0; to < experts; ++to) {
        const double moved = loads[placement[from]] - loads[placement[to]];
        const double peak = std::max(totals[busiest] - moved, totals[rank_of[to]] + moved);
        if (peak >= least_peak) continue;
        least_peak = peak;
        best = {from, to};
      }
    }
    if (!best) break;
    const auto [from, to] = *best;
    const double moved = loads[placement[from]] - loads[placement[to]];
    totals[busiest] -= moved;
    totals[rank_of[to]] += moved;
    std::swap(placement[from], placement[to]);
  }
  return placement;
}

}  // namespace tare::train
