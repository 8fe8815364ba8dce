// The tuner's core, for matmuls and generated kernels alike: ways to do one piece of work take
// turns.
#pragma once

#include <algorithm>
#include <set>
#include <vector>

#include "device/benchmark_case.h"

namespace tare {

/// A way must take less than this share of the usual one's time, or the gain may be noise.
constexpr double kMargin = 0.97;

/// The first to enter is the usual way.
template <class Way>
class Race {
 public:
  struct Entrant {
    Way way;
    BenchmarkCase timed;
  };

  void enter(Way way, BenchmarkCase timed) {
    entrants_.push_back({std::move(way), std::move(timed)});
  }
  [[nodiscard]] size_t size() const { return entrants_.size(); }

  void take_turn(size_t turn, bool is_first_round) {
    // A way that takes this many times as long as another is timed only once.
    constexpr double kHopeless = 1.5;
    BenchmarkCase& timed = entrants_[turn].timed;
    if (is_first_round || turn == 0 || timed.seconds() < kHopeless * quickest().timed.seconds())
      timed.time_once();
  }

  [[nodiscard]] const Entrant& usual() const { return entrants_[0]; }
  [[nodiscard]] const Entrant& quickest() const {
    return *std::ranges::min_element(entrants_, {},
                                     [](const Entrant& each) { return each.timed.seconds(); });
  }
  /// The usual way, unless another has beaten it clearly, and in every round.
  [[nodiscard]] const Entrant& winner() const {
    const BenchmarkCase& best = quickest().timed;
    return best.seconds() < kMargin * usual().timed.seconds() && best.always_beats(usual().timed)
               ? quickest()
               : usual();
  }

 private:
  std::vector<Entrant> entrants_;
};

/// Searches a space that is too large for one race, after csTuner. A group gives the neighbours of
/// a way that differ in settings which interact. Groups race in turn against the best so far, for
/// as long as one of them pays, and no loser races again.
template <class Way>
Way search(dev::Device& device, Way best,
           const std::vector<std::function<std::vector<Way>(const Way&)>>& groups,
           const std::function<Launch(const Way&)>& launch_of) {
  constexpr int kSearchRounds = 3;
  std::set<Way> seen = {best};
  for (size_t turn = 0, last_gain = 0; turn < last_gain + groups.size(); ++turn) {
    Race<Way> race;
    const auto enter = [&](const Way& way) { race.enter(way, {device, {launch_of(way)}, 1e-2}); };
    for (const Way& way : groups[turn % groups.size()](best)) {
      if (!seen.insert(way).second) continue;
      if (race.size() == 0) enter(best);
      enter(way);
    }
    for (size_t lap = 0; lap < kSearchRounds * race.size(); ++lap)
      race.take_turn(lap % race.size(), lap < race.size());
    if (race.size() == 0 || race.winner().way == best) continue;
    best = race.winner().way;
    last_gain = turn + 1;
  }
  return best;
}

}  // namespace tare
