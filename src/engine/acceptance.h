// How often drafts turn out right.
#pragma once

#include <array>
#include <bit>

#include "engine/ngram_index.h"

namespace tare {

/// Recent hits and misses, by the length of the match that a draft continued. Length zero stands
/// for the model's own drafts.
class Acceptance {
 public:
  void record(int length, bool hit) {
    Count& count = counts_[class_of(length)];
    count = {count.hits * kMemory + (hit ? 1 : 0), count.trials * kMemory + 1};
  }

  /// The chance of a hit. It is `prior` until there is evidence.
  [[nodiscard]] double chance(int length, double prior) const {
    const Count& count = counts_[class_of(length)];
    return (count.hits + kPriorTrials * prior) / (count.trials + kPriorTrials);
  }
  [[nodiscard]] double chance(int length) const { return chance(length, kUsual[class_of(length)]); }

 private:
  static constexpr double kMemory = 0.98;
  static constexpr double kPriorTrials = 6;
  /// For lengths 0, 1, 2, 3, and from 4, 8, 16 and 32 on.
  static constexpr std::array kUsual = {0.8, 0.15, 0.3, 0.45, 0.6, 0.75, 0.85, 0.93};

  struct Count {
    double hits = 0;
    double trials = 0;
  };

  static int class_of(int length) {
    if (length >= NgramIndex::kLongestMatch) return kUsual.size() - 1;
    return length < 4 ? length
                      : static_cast<int>(std::bit_width(static_cast<unsigned>(length))) + 1;
  }

  std::array<Count, kUsual.size()> counts_;
};

}  // namespace tare
