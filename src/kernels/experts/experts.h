// Sending each row to a few of many experts, and adding up what they make of it.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/buffer.h"
#include "device/kernel.h"

namespace tare {

constexpr int kMaxExperts = 1024;
/// In a stack of experts, each has a multiple of this many rows: whole panels, and whole strips.
constexpr int kExpertRowMultiple = 32;

/// The experts that one device has. Choices of any other are skipped.
struct ExpertRange {
  int first = 0;
  int count = 0;

  bool operator==(const ExpertRange&) const = default;
};

struct Routing {
  /// For each row, the numbers of its experts, no two alike, and then their weights. All are F32,
  /// so they travel as any rows do. Choice j of row r is called pair r * chosen() + j.
  Rows topk;
  ExpertRange experts;

  [[nodiscard]] TARE_HOST_DEVICE bool is_set() const { return topk.width > 0; }
  [[nodiscard]] TARE_HOST_DEVICE int chosen() const { return topk.width / 2; }
  [[nodiscard]] TARE_HOST_DEVICE int pairs() const { return topk.count * chosen(); }

  /// Counted from `experts.first`, or -1 if it is elsewhere.
  [[nodiscard]] TARE_HOST_DEVICE int expert_of(int row, int choice) const {
    const int expert = static_cast<int>(topk.row(row)[choice]) - experts.first;
    return expert >= 0 && expert < experts.count ? expert : -1;
  }
  [[nodiscard]] TARE_HOST_DEVICE int expert_of(int pair) const {
    return expert_of(pair / chosen(), pair % chosen());
  }
  [[nodiscard]] TARE_HOST_DEVICE float weight_of(int row, int choice) const {
    return topk.row(row)[chosen() + choice];
  }
  /// The row that a pair reads of `x`, which has one for each pair or for each row of `topk`.
  [[nodiscard]] TARE_HOST_DEVICE int row_in(const Rows& x, int pair) const {
    return x.count == topk.count ? pair / chosen() : pair;
  }
};

/// How scores become choices and weights.
struct RoutingRule {
  bool normalises = true;  ///< Whether the chosen experts' weights add up to 1.
  bool is_sigmoid =
      false;  ///< Whether a weight is its score's sigmoid, rather than from a softmax.
  /// The experts are in so many equal groups, and only the best groups are chosen from.
  int groups = 1;
  int chosen_groups = 1;
};

/// Chooses each row's experts, from the highest merit down, and weighs them.
struct RouteCall {
  Rows scores;  ///< A column for each expert.
  Rows topk;    ///< As in Routing.
  RoutingRule rule = {};
  const float* expert_scales = nullptr;  ///< If set, each weight is multiplied by its expert's.
  const float* merit_biases =
      nullptr;  ///< If set, they bear on the choice, and not on the weights.

  /// An expert's weight, before it is divided by `total`.
  [[nodiscard]] TARE_HOST_DEVICE float odds(float score, float highest) const {
    return rule.is_sigmoid ? 1 / (1 + expf(-score)) : expf(score - highest);
  }
  /// So many of the best experts' odds are added up.
  [[nodiscard]] TARE_HOST_DEVICE int summed() const {
    return rule.normalises ? topk.width / 2 : scores.width;
  }
  [[nodiscard]] TARE_HOST_DEVICE float total(float sum) const {
    return !rule.is_sigmoid ? sum : rule.normalises ? sum + 1e-20F : 1;
  }
  [[nodiscard]] TARE_HOST_DEVICE float merit(float score, int expert) const {
    return (rule.is_sigmoid ? odds(score, 0) : score) +
           (merit_biases != nullptr ? merit_biases[expert] : 0);
  }
  /// That of its best expert, or under a sigmoid that of its best two together.
  [[nodiscard]] TARE_HOST_DEVICE float merit_of_group(const float* merits, int group) const {
    const int size = scores.width / rule.groups;
    float best = -INFINITY;
    float second = -INFINITY;
    for (int i = group * size; i < (group + 1) * size; ++i) {
      second = fmaxf(second, fminf(best, merits[i]));
      best = fmaxf(best, merits[i]);
    }
    return rule.is_sigmoid && size > 1 ? best + second : best;
  }
};

/// The higher, the sooner an expert is chosen. Among equal scores the lowest number goes first. NaN
/// goes before all, and so reaches the result.
TARE_HOST_DEVICE uint64_t priority_of(float score, int expert) {
  const auto bits = bit_cast<uint32_t>(score + 0.0F);  // The sum makes -0 into +0.
  const uint32_t ordered = bits >> 31 != 0 ? ~bits : bits | 1U << 31;
  const bool is_nan = (bits & 0x7fffffff) > 0x7f800000;
  return uint64_t{is_nan ? ~0U : ordered} << 32 | static_cast<uint32_t>(kMaxExperts - expert);
}

/// How many of `count` priorities are higher than this one.
TARE_HOST_DEVICE int rank_among(const uint64_t* priorities, int count, uint64_t priority) {
  int rank = 0;
  for (int i = 0; i < count; ++i) rank += priorities[i] > priority ? 1 : 0;
  return rank;
}

/// out = each pair's row of `x`, plus the row of `biases` for its expert.
struct ExpertBiasCall {
  Rows x;
  Routing routing;  ///< Its range is that of all the experts.
  Rows out;
  const float* biases;

  [[nodiscard]] TARE_HOST_DEVICE const float* bias_of(int pair) const {
    return biases + int64_t{routing.expert_of(pair)} * x.width;
  }
};

/// out = the weighted sum of each row's pairs in `x`, in the order of its choices; then the scale;
/// then + residual.
struct CombineCall {
  Rows x;
  Routing routing;
  Rows out;
  float scale = 1;
  Rows residual = {};
};

TARE_KERNEL(void, route, const RouteCall& call);
TARE_KERNEL(void, add_expert_biases, const ExpertBiasCall& call);
TARE_KERNEL(void, combine_experts, const CombineCall& call);

}  // namespace tare
