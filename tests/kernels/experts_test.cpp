#include "llm/ops/experts.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/random_tensor.h"
#include "core/slices.h"
#include "kernels/harness.h"
#include "layouts/integer/quantise.h"
#include "layouts/sparse/prune.h"
#include "llm/models/model.h"
#include "llm/runtime/runner.h"

namespace tare {
namespace {

constexpr int kExperts = 5;
constexpr int kChosen = 2;
constexpr int kOutputs = 96;  // An odd number of strips.
constexpr int kColumns = 72;

constexpr const char* kModel = R"({
  "model_type": "qwen3_moe", "vocab_size": 40, "hidden_size": 40, "num_hidden_layers": 1,
  "num_attention_heads": 2, "num_key_value_heads": 1, "num_experts": 5, "num_experts_per_tok": 3,
  "moe_intermediate_size": 20, "initializer_range": 0.3})";

class Experts : public OnTarget {
 protected:
  std::vector<float> route(std::span<const float> scores, int experts, int chosen,
                           bool normalises = true, const float* scales = nullptr) {
    const DeviceRows in(device(), DType::kF32, scores, experts);
    const DeviceRows topk(device(), DType::kF32, in->count, 2 * chosen);
    kernels::route(device(), {*in, *topk, {normalises}, scales});
    return topk.download();
  }

  /// Each pair's product must have the bits that its expert alone gives, and others stay zero.
  void check_products(const TensorSource& stack, const std::vector<float>& topk, ExpertRange range,
                      int rows_per_token, int variant = -1) {
    const auto pack = [&](int first, int count) {
      return kernels::pack(
          device(),
          for_products(slice_rows(stack, int64_t{first} * kOutputs, int64_t{count} * kOutputs, "")),
          Weights::kLossless);
    };
    const DeviceRows routes(device(), DType::kF32, topk, 2 * kChosen);
    const int pairs = routes->count * kChosen;
    const auto values = random_values("x", routes->count * rows_per_token, kColumns, stack.dtype);
    const DeviceRows x(device(), device().operand_type(stack.dtype), values, kColumns);
    const DeviceRows out(device(), DType::kF32, pairs, kOutputs);
    pack(range.first, range.count)
        ->run({.x = *x, .out = *out, .variant = variant, .routing = {*routes, range}});

    std::vector<float> expected(int64_t{pairs} * kOutputs);
    for (int expert = range.first; expert < range.first + range.count; ++expert) {
      std::vector<int64_t> own;
      std::vector<float> rows;
      for (int64_t pair = 0; pair < pairs; ++pair) {
        if (static_cast<int>(topk[pair + pair / kChosen * kChosen]) != expert) continue;
        own.push_back(pair);
        std::copy_n(&values[pair * rows_per_token / kChosen * kColumns], kColumns,
                    std::back_inserter(rows));
      }
      if (own.empty()) continue;
      const std::vector<float> products = multiply(*pack(expert, 1), rows);
      for (size_t i = 0; i < own.size(); ++i) {
        std::copy_n(&products[i * kOutputs], kOutputs, &expected[own[i] * kOutputs]);
      }
    }
    EXPECT_EQ(out.download(), expected);
  }

  std::vector<float> random_choices(int tokens) {
    return route(random_values("scores", tokens, kExperts), kExperts, kChosen);
  }

  /// The logits of each token, which run `chunk` at a time.
  std::vector<float> logits_of(const TokenGraph& graph, const LoadOptions& options, int chunk) {
    const std::vector<int32_t> tokens = {3, 1, 4, 15, 9, 26, 5, 35, 8, 9, 7, 32};
    const int count = static_cast<int>(tokens.size());
    Runner runner(device(), graph, options);
    runner.reserve({.tokens = count, .outputs = count, .pages = 1});
    const std::vector<SamplingParams> sampling(chunk);
    const std::vector<int32_t> pages = {0};
    const size_t vocabulary = runner.vocabulary();
    std::vector<float> logits(count * vocabulary);
    for (int first = 0; first < count; first += chunk) {
      const Segment segment{.tokens = std::span(tokens).subspan(first, chunk),
                            .position = first,
                            .pages = pages,
                            .sampling = sampling};
      runner.step({&segment, 1});
      runner.read_outputs(0, std::span(logits).subspan(first * vocabulary, chunk * vocabulary));
    }
    return logits;
  }
};

TEST_P(Experts, TheHighestScoresAreChosenAndWeighedByASoftmax) {
  constexpr int kMany = 70;
  constexpr int kTop = 6;
  const std::vector<float> scores = random_values("scores", 1, kMany);
  const std::vector<float> scales = random_values("scales", 1, kMany);
  for (const bool normalises : {true, false}) {
    const std::vector<double> expected = top_k_routes(scores, kTop, normalises, scales);
    const std::vector<float> found = route(scores, kMany, kTop, normalises, on_device(scales));
    for (int i = 0; i < 2 * kTop; ++i) EXPECT_NEAR(found[i], expected[i], 1e-6);
  }
}

TEST_P(Experts, TiesGoToTheLowestNumberAndNaNReachesTheWeights) {
  EXPECT_EQ(route(std::vector<float>{-1, -0.0F, 0, 0, -INFINITY}, 5, 2),
            (std::vector<float>{1, 2, 0.5, 0.5}));
  const std::vector<float> found = route(std::vector<float>{1, -NAN, 3, NAN}, 4, 3);
  EXPECT_EQ(std::vector(found.begin(), found.begin() + 3), (std::vector<float>{1, 3, 2}));
  EXPECT_TRUE(std::isnan(found[3]));
}

TEST_P(Experts, EveryFormatMultipliesEachRowByItsOwnExperts) {
  const TensorSource plain =
      random_tensor({"stack", DType::kBF16, {kExperts * kOutputs, kColumns}});
  for (const TensorSource& stack : {plain, random_tensor({"wide", DType::kF32, plain.shape}),
                                    prune(plain, {0.6}, {}), quantise(plain, formats::kInt4, {})}) {
    check_products(stack, random_choices(1), {0, kExperts}, kChosen);
    check_products(stack, random_choices(3), {0, kExperts}, 1);
  }
  check_products(plain, random_choices(1), {1, 2}, 1);
  check_products(plain, random_choices(9), {2, 3}, kChosen);
}

TEST_P(Experts, AllRowsMayChooseTheSameExperts) {
  const TensorSource stack =
      random_tensor({"stack", DType::kBF16, {kExperts * kOutputs, kColumns}});
  std::vector<float> topk;
  for (int row = 0; row < (on_gpu() ? 67 : 270); ++row) topk.insert(topk.end(), {4, 1, 1, 1});
  const auto variants = std::ssize(kernels::pack(device(), stack, Weights::kLossless)->variants());
  for (int variant = -1; variant < variants; ++variant) {
    check_products(stack, topk, {3, 2}, 1, variant);
  }
}

TEST_P(Experts, ManyPairsAreSortedBySeveralBlocks) {
  const TensorSource stack =
      random_tensor({"stack", DType::kBF16, {kExperts * kOutputs, kColumns}});
  check_products(stack, random_choices(600), {1, 1}, 1);
}

TEST_P(Experts, AMixSkipsTheRowsOfExpertsThatAreElsewhere) {
  const DeviceRows topk(device(), DType::kF32, std::vector<float>{2, 0, 1, 0.5, 0.25, 4}, 6);
  const DeviceRows x(device(), DType::kF32, std::vector<float>{2, 4, NAN, NAN, 1, 3}, 2);
  const DeviceRows residual(device(), DType::kF32, std::vector<float>{100, 200}, 2);
  const DeviceRows out(device(), DType::kF32, 1, 2);
  kernels::combine_experts(device(), {*x, {*topk, {1, 2}}, *out, 2, *residual});
  EXPECT_EQ(out.download(), (std::vector<float>{110, 228}));
}

TEST_P(Experts, LogitsDoNotDependOnFusionPackingOrNeighbours) {
  const Model model = random_model(kModel);
  const std::vector<float> expected = logits_of(model.graph, {.fuse = false}, 12);
  EXPECT_EQ(logits_of(model.graph, {}, 1), expected);  // Replayed, from the second step on.
  EXPECT_EQ(logits_of(model.graph, {.weights = Weights::kDense}, 4), expected);
}

/// An embedding, and one stack of which only some experts are kept.
struct PartialMixture : TokenGraph {
  explicit PartialMixture(ExpertRange kept) {
    TokenGraph whole;
    const Value x = whole.keep_outputs(whole.embed(random_tensor({"x", DType::kF32, {40, 8}})));
    const Value topk = whole.route(x, {.chosen = 3});
    const auto experts = unstack(random_tensor({"experts", DType::kF32, {8, 10, 8}}));
    whole.combine(whole.expert_linear(x, topk, "stack", experts), topk);
    for (Node node : whole.nodes()) {
      keep_experts(node, kept);
      append(std::move(node));
    }
  }
};

TEST_P(Experts, RangesAddUpToTheWhole) {
  const std::vector<float> low = logits_of(PartialMixture({0, 3}), {}, 12);
  const std::vector<float> high = logits_of(PartialMixture({3, 5}), {}, 12);
  std::vector<double> sums(low.size());
  std::ranges::transform(low, high, sums.begin(), std::plus<double>());
  EXPECT_TRUE(is_close(logits_of(PartialMixture({0, 8}), {}, 12), sums, 1e-6));
}

INSTANTIATE_TEST_SUITE_P(, Experts, testing::ValuesIn(all_targets()), name_of_target);

}  // namespace
}  // namespace tare
