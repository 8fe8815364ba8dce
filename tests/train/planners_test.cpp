#include "tare/planners.h"

#include <gmock/gmock.h>

#include <numeric>
#include <random>

#include "support/errors.h"
#include "train/size_fit.h"

namespace tare::train {
namespace {

using testing::ElementsAre;
using Numbers = std::vector<double>;

double slowest_of(const Numbers& seconds, const Split& split) {
  double slowest = 0;
  for (size_t i = 1; i < split.size(); ++i) {
    EXPECT_LT(split[i - 1], split[i]);
    slowest =
        std::max(slowest, std::reduce(seconds.begin() + split[i - 1], seconds.begin() + split[i]));
  }
  return slowest;
}

TEST(SizeFit, FindsAQuadraticAndExtrapolates) {
  const auto cost = [](int64_t length) { return 500 + 7.0 * length + 0.25 * length * length; };
  SizeFit fit;
  for (const int64_t length : {16, 90, 40, 128}) fit.add({length, length}, cost(length));
  EXPECT_NEAR(fit.at({1000, 1000}) / cost(1000), 1, 1e-3);
}

TEST(ActivationPlanner, KeepsThenPacksThenRecomputesTheEarliestAndCheapest) {
  ActivationPlanner planner(4, 4100);
  for (const int64_t tokens : {10, 20}) {
    std::vector<BlockUse> uses(4, {100 * tokens, 75 * tokens, 5 * tokens, 0.1 * tokens, 1e-3});
    uses[3].forward_seconds *= 2;
    planner.observe({tokens, 10}, uses);
  }
  const auto count = [&](int64_t tokens, Holding holding) {
    return std::ranges::count(planner.plan({tokens, 10}), holding);
  };
  EXPECT_EQ(count(10, Holding::kKeep), 4);
  EXPECT_EQ(count(12, Holding::kPack), 3);
  EXPECT_EQ(count(12, Holding::kRecompute), 0);
  EXPECT_EQ(count(20, Holding::kRecompute), 2);
  EXPECT_NE(planner.plan({20, 10})[3], Holding::kRecompute);
  EXPECT_TRUE(fails_with([&] { ActivationPlanner(1, 0); }, {"budget must be positive"}));
}

TEST(BalancedSplit, IsAsGoodAsTheBestOfAllSplits) {
  std::mt19937 random(0);
  for (int trial = 0; trial < 300; ++trial) {
    Numbers seconds(4 + random() % 8);
    for (double& each : seconds) each = static_cast<double>(random() % 4 * (random() % 9));
    const int layers = static_cast<int>(seconds.size());
    double least = 1e9;
    for (int a = 1; a < layers; ++a) {
      for (int b = a + 1; b < layers; ++b) {
        for (int c = b + 1; c < layers; ++c) {
          least = std::min(least, slowest_of(seconds, {0, a, b, c, layers}));
        }
      }
    }
    EXPECT_EQ(slowest_of(seconds, balanced_split(seconds, 4)), least);
  }
  EXPECT_TRUE(fails_with([&] { balanced_split(Numbers(2), 3); }, {"cannot split 2 layers into 3"}));
}

TEST(StagePlanner, FollowsTheLengthUnlessMovingCostsMore) {
  for (const double move : {0.0, 1e9}) {
    StagePlanner planner({0, 3, 6});
    // Five layers of attention, and a head whose time is linear.
    for (const int64_t length : {8, 64, 512}) {
      Numbers seconds(6, static_cast<double>(length * length));
      seconds[5] = 400.0 * static_cast<double>(length);
      planner.observe({length, length}, seconds);
    }
    const auto settled = [&](int64_t length) {
      Split split;
      for (int step = 0; step < 20; ++step) {
        split = planner.plan(std::vector<BatchSize>(4, {length, length}), Numbers(6, move));
      }
      return split[1];
    };
    EXPECT_EQ(settled(16), move == 0 ? 5 : 3);
    EXPECT_EQ(settled(400), 3);
  }
}

TEST(RankBalancer, GivesWorkInProportionToSpeedAndEveryRankSome) {
  RankBalancer balancer(3);
  const auto counts = [&](int microbatches) {
    std::vector<int> found(3);
    for (const int rank : balancer.assign(Numbers(microbatches, 1))) ++found[rank];
    return found;
  };
  EXPECT_THAT(counts(9), ElementsAre(3, 3, 3));
  balancer.observe(Numbers{3, 3, 3}, Numbers{1, 2, 1});
  EXPECT_THAT(counts(10), ElementsAre(4, 2, 4));
  balancer.observe(Numbers{4, 2, 4}, Numbers{1, 900, 1});
  EXPECT_THAT(counts(7), ElementsAre(3, 1, 3));
  EXPECT_TRUE(fails_with([&] { counts(2); }, {"3 ranks cannot share 2"}));
}

TEST(PlaceExperts, EvensTheLoadWithOneSwapAndThenRests) {
  const Numbers loads = {9, 8, 1, 2, 1, 1};
  const std::vector<int> placed = place_experts(loads, {0, 1, 2, 3, 4, 5}, 2, 0.05);
  EXPECT_EQ(loads[placed[0]] + loads[placed[1]] + loads[placed[2]], 11);
  EXPECT_THAT(placed, ElementsAre(3, 1, 2, 0, 4, 5));
  EXPECT_EQ(place_experts(loads, placed, 2, 0), placed);
  EXPECT_TRUE(fails_with(
      [&] {
        place_experts(loads, {0, 0, 2, 3, 4, 5}, 2, 0);
      },
      {"each of 6 experts once"}));
}

}  // namespace
}  // namespace tare::train
