// The cases for all of a model's kernels but its matmuls.
#include <fmt/format.h>

#include <array>
#include <numeric>

#include "check/attention_rig.h"
#include "check/delta_rig.h"
#include "check/gate/cases.h"
#include "core/random_tensor.h"
#include "kernels/delta/delta.h"
#include "kernels/low_rank/low_rank.h"

namespace tare::checks {
namespace {

void check_attention(const Subject& subject, const AttentionShape& shape, int prefill_tokens) {
  AttentionRig rig(subject.device);
  rig.fill(shape);
  const std::vector<double> expected = rig.expected(prefill_tokens);
  expect_close("prefill", rig.attend(prefill_tokens, true), expected, 2 * rig.tolerance());
  const auto last_two = std::span(expected).last(size_t{2} * shape.width());
  expect_close("decoding", rig.attend(2, false), last_two, 2 * rig.tolerance());
}

/// A prompt, and then two more tokens.
void check_delta(const Subject& subject, const DeltaShape& shape, int prompt) {
  DeltaRig rig(subject.device);
  const DeltaLayer layer(shape, prompt + 2);
  float* states = rig.dirty_slots(layer);
  std::vector<float> found = rig.run(layer, states, {{0, 0, 0, prompt, prompt, 1, 1}});
  std::ranges::copy(rig.run(layer, states, {{0, prompt, prompt, prompt + 2, prompt + 2, 1, 1}}),
                    std::back_inserter(found));
  expect_close("the result", found, layer.expected(), kF32Tolerance);
}

void check_sampling(const Subject& subject, int vocabulary) {
  Rig rig(subject.device);
  const std::vector<float> logits = random_values("logits", 1, vocabulary);
  const std::vector<SamplingParams> sampling = {
      {.alternatives = 2},
      {.temperature = 1, .seed = 1},
      {.temperature = 0.7F, .top_k = 20, .top_p = 0.9F, .seed = 2},
      {.temperature = 2, .top_p = 0.5F, .min_p = 0.3F, .seed = 3}};
  std::vector<SampledToken> sampled = rig.pick(logits, sampling);
  for (const int row : {0, 2})
    sampled[row] = rig.pick(logits, {sampling[row]})[0];  // Over many blocks.
  for (size_t i = 0; i < sampling.size(); ++i) {
    const int expected = sampled_by_sorting(logits, sampling[i]);
    if (sampled[i].token == expected) continue;
    throw Mismatch(fmt::format("row {} gave token {}, not {}", i, sampled[i].token, expected));
  }
  const std::vector<int> order = likeliest_first(logits);
  const double log_mass = log_mass_of(logits);
  expect_close("log-probabilities", std::array{sampled[0].logprob, sampled[0].top_logprobs[1]},
               std::array{logits[order[0]] - log_mass, logits[order[1]] - log_mass}, kF32Tolerance);

  std::vector<uint32_t> mask(ceil_div(vocabulary, 32), ~0U);
  mask[order[0] / 32] ^= 1U << order[0] % 32;
  const SamplingParams narrowed{
      .adjustments = rig.on_device(std::vector{Adjustment{order[1], 1, -100}}),
      .adjustment_count = 1,
      .mask = rig.on_device(mask)};
  if (rig.pick(logits, {narrowed})[0].token != order[2]) {
    throw Mismatch("a mask or a bias was not applied");
  }
}

void check_activations(const Subject& subject) {
  using enum Activation;
  constexpr int kWidth = 301;
  dev::Device& device = *subject.device;
  const std::vector<float> values = random_values("x", 2, kWidth);
  const DeviceRows x(device, DType::kF32, values, kWidth);
  const DeviceRows out(device, DType::kF32, 2, kWidth);
  for (const Activation activation : {kNone, kSilu, kGeluTanh, kTanh, kRelu, kSigmoid, kGelu}) {
    kernels::elementwise(device, {*x, *out, 2, activation, ElementwiseCall::Combine::kAdd, *x});
    std::vector<double> expected(values.size());
    std::ranges::transform(values, expected.begin(),
                           [&](float value) { return activated(activation, 2 * value) + value; });
    expect_close(fmt::format("activation {}", static_cast<int>(activation)), out.download(),
                 expected, kF32Tolerance);
  }
}

void check_norms(const Subject& subject) {
  Rig rig(subject.device);
  for (const int size : {7, 128, 2053}) {
    const std::vector<float> values = random_values("x", 2, 2 * size);
    const std::vector<float> weights = random_values("weights", 1, size);
    const DeviceRows x(rig.device(), DType::kF32, values, 2 * size);
    const DeviceRows out(rig.device(), DType::kF32, 2, 2 * size);
    kernels::norm_rope(rig.device(), std::array{NormRopeCall{
                                         *x, size, rig.on_device(weights), 0.25F, {}, {}, *out}});
    expect_close(fmt::format("groups of {}", size), out.download(),
                 rms_normalised(values, weights, 0.25), kF32Tolerance);
  }
}

void check_layer_norm(const Subject& subject) {
  constexpr int kWidth = 77;
  Rig rig(subject.device);
  const std::vector<float> values = random_values("x", 1, kWidth);
  const std::vector<float> weights = random_values("weights", 2, kWidth);
  std::vector<float> centred = values;
  for (float& value : centred) value -= std::reduce(values.begin(), values.end()) / kWidth;
  std::vector<double> expected = rms_normalised(centred, std::span(weights).first(kWidth), 0.25);
  for (int i = 0; i < kWidth; ++i) expected[i] += weights[kWidth + i];
  const DeviceRows x(rig.device(), DType::kF32, values, kWidth);
  const DeviceRows out(rig.device(), DType::kF32, 1, kWidth);
  kernels::layer_norm(rig.device(), {*x, *out, rig.on_device(weights), 0.25F});
  expect_close("the result", out.download(), expected, kF32Tolerance);
}

/// Of rows 2 and 3, which are the second and third of their text.
void check_pooling(const Subject& subject) {
  using enum Pooling;
  constexpr int kWidth = 301;
  Rig rig(subject.device);
  const std::vector<float> values = random_values("x", 5, kWidth);
  const DeviceRows x(rig.device(), DType::kF32, values, kWidth);
  const DeviceRows out(rig.device(), DType::kF32, 1, kWidth);
  for (const Pooling mode : {kFirst, kLast, kMax, kMean, kRootMean, kWeightedMean}) {
    std::vector<double> expected;
    for (int i = 0; i < kWidth; ++i) {
      const double a = values[2 * kWidth + i];
      const double b = values[3 * kWidth + i];
      const std::array all = {
          a, b, std::max(a, b), (a + b) / 2, (a + b) / std::sqrt(2), (2 * a + 3 * b) / 5};
      expected.push_back(all.at(static_cast<int>(mode)));
    }
    kernels::pool(rig.device(), {*x, *out, rig.on_device(std::vector{TextRows{1, 3, 1}}), mode});
    expect_close(fmt::format("mode {}", static_cast<int>(mode)), out.download(), expected,
                 kF32Tolerance);
  }
}

/// Adapter 0 has two interleaved updates, 1 has none, and 2 has one for some of the products.
void check_low_rank(const Subject& subject) {
  constexpr int kColumns = 150;
  constexpr int kProducts = 74;
  constexpr int kRank = 5;
  Rig rig(subject.device);
  const std::vector<int32_t> adapters = {2, -1, 0, 0, 0, 0, 0, 1};
  const auto count = static_cast<int>(adapters.size());
  const std::vector<float> values = random_values("x", count, kColumns, DType::kBF16);
  std::vector<LowRankUpdate> updates = {
      {0, 2, {}, {}, 0, 2}, {0, 1, {}, {}, 1, 2}, {2, 3, {}, {}, 9}};
  std::vector<double> expected(size_t{kProducts} * count);
  for (LowRankUpdate& update : updates) {
    const auto factor = [&](int rows, int columns) {
      return std::make_shared<TensorSource>(
          random_tensor({fmt::format("{} {}", update.first, rows),
                         update.first == 1 ? DType::kF32 : DType::kBF16,
                         {rows, columns},
                         0,
                         1}));
    };
    update.down = factor(kRank, kColumns);
    update.up = factor(kProducts / 2, kRank);
    const std::vector<double> inner = product_of(read_floats(*update.down), values, kColumns);
    const std::vector<double> products =
        product_of(read_floats(*update.up), std::vector<float>(inner.begin(), inner.end()), kRank);
    for (int i = 0; i < std::ssize(products); ++i) {
      const int row = i / (kProducts / 2);
      if (adapters[row] != update.adapter) continue;
      expected[row * kProducts + update.first + i % (kProducts / 2) * update.step] =
          update.scale * products[i];
    }
  }
  const DeviceRows x(rig.device(), rig.device().operand_type(DType::kBF16), values, kColumns);
  float* scratch = rig.on_device(std::vector<float>(size_t{2} * kRowAlignment * count, NAN));
  const PackedUpdates packed(rig.device(), updates);
  std::vector<float> found(expected.size());
  download_rows(rig.device(), found,
                packed.multiply(*x, rig.on_device(adapters), kProducts, scratch));
  expect_close("the addend", found, expected, kF32Tolerance);
}

void check_rope(const Subject& subject) {
  constexpr int kHeadSize = 74;
  Rig rig(subject.device);
  const std::vector<float> frequencies = random_values("frequencies", 1, kHeadSize / 2);
  const std::vector<TokenPosition> places = {{nullptr, 3}, {nullptr, 131071}};
  const std::vector<float> values = random_values("x", 2, 3 * kHeadSize);
  const DeviceRows x(rig.device(), DType::kF32, values, 3 * kHeadSize);
  const DeviceRows turns(rig.device(), DType::kF32, 2, kHeadSize);
  const DeviceRows out(rig.device(), DType::kF32, 2, 3 * kHeadSize);
  kernels::rope_table(rig.device(),
                      {rig.on_device(places), rig.on_device(frequencies), {1.5F}, *turns});
  kernels::norm_rope(rig.device(),
                     std::array{NormRopeCall{*x, kHeadSize, nullptr, 0, *turns, {}, *out}});
  expect_close("the result", out.download(), rope_rotated(values, places, frequencies, 1.5),
               kF32Tolerance);
}

void check_routing(const Subject& subject) {
  constexpr int kExperts = 70;
  constexpr int kChosen = 6;
  constexpr int kWidth = 45;
  Rig rig(subject.device);
  const std::vector<float> scores = random_values("scores", 1, kExperts);
  const std::vector<float> scales = random_values("scales", 1, kExperts);
  const std::vector<double> routes = top_k_routes(scores, kChosen, true, scales);
  const DeviceRows in(rig.device(), DType::kF32, scores, kExperts);
  const DeviceRows topk(rig.device(), DType::kF32, 1, 2 * kChosen);
  kernels::route(rig.device(), {*in, *topk, {}, rig.on_device(scales)});
  expect_close("top-k", topk.download(), routes, kF32Tolerance);

  const std::vector<float> parts = random_values("x", kChosen, kWidth);
  std::vector<double> sums(kWidth);
  for (int i = 0; i < kChosen * kWidth; ++i) {
    sums[i % kWidth] += routes[kChosen + i / kWidth] * parts[i];
  }
  const DeviceRows x(rig.device(), DType::kF32, parts, kWidth);
  const DeviceRows out(rig.device(), DType::kF32, 1, kWidth);
  kernels::combine_experts(rig.device(), {*x, {*topk, {0, kExperts}}, *out});
  expect_close("combining", out.download(), sums, kF32Tolerance);
}

/// The second of two groups has the better pair, and its last expert is chosen for its bias alone.
void check_grouped_routing(const Subject& subject) {
  Rig rig(subject.device);
  const DeviceRows scores(rig.device(), DType::kF32, std::vector<float>{9, -9, -9, 1, 0.5F, 0}, 6);
  const DeviceRows topk(rig.device(), DType::kF32, 1, 4);
  const float* biases = rig.on_device(std::vector<float>{0, 0, 0, 0, 0, 0.15F});
  kernels::route(rig.device(), {*scores, *topk, {true, true, 2, 1}, nullptr, biases});
  const double first = 1 / (1 + std::exp(-1.0));
  expect_close("top-k", topk.download(),
               std::array{3.0, 5.0, first / (first + 0.5), 0.5 / (first + 0.5)}, kF32Tolerance);
}

/// gpt-oss's: the experts' biases, and then the clamped gate.
void check_biased_gate(const Subject& subject) {
  constexpr int kWidth = 42;
  Rig rig(subject.device);
  const std::vector<float> values = random_values("x", 2, kWidth);
  const std::vector<float> biases = random_values("biases", 3, kWidth);
  const DeviceRows topk(rig.device(), DType::kF32, std::vector<float>{2, 1, 0, 0}, 4);
  const DeviceRows x(rig.device(), DType::kF32, values, kWidth);
  const DeviceRows out(rig.device(), DType::kF32, 2, kWidth / 2);
  kernels::add_expert_biases(rig.device(), {*x, {*topk, {0, 3}}, *x, rig.on_device(biases)});
  kernels::clamped_gate(rig.device(), {*x, *out, 2, 1});
  const auto sum = [&](int i) {
    return double{values[i]} + biases[(2 - i / kWidth) * kWidth + i % kWidth];
  };
  std::vector<double> expected;
  for (int i = 0; i < 2 * kWidth; i += 2) {
    const double gate = std::min(sum(i), 1.0);
    expected.push_back(gate / (1 + std::exp(-2 * gate)) * (std::clamp(sum(i + 1), -1.0, 1.0) + 1));
  }
  expect_close("the result", out.download(), expected, kF32Tolerance);
}

void check_joined_heads(const Subject& subject) {
  const DeviceRows a(*subject.device, DType::kF32, std::vector<float>{1, 2, 3, 4}, 2);
  const DeviceRows b(*subject.device, DType::kF32, std::vector<float>{5, 6}, 2);
  const DeviceRows out(*subject.device, DType::kF32, std::vector<float>(8, 9), 8);
  kernels::join_heads(*subject.device, {*a, *b, *out, 1, 2});
  expect_close("the heads", out.download(), std::array<double, 8>{1, 2, 5, 0, 3, 4, 6, 0},
               kF32Tolerance);
}

}  // namespace

Cases attention_cases(const Subject& subject) {
  using enum DType;
  using enum KvFormat;
  // Each type has a kernel for heads of up to 64, 128, 256 and 512, with codes and without.
  std::vector<AttentionShape> shapes = {{kBF16, 64, 2, 3, 70, 45},
                                        {kBF16, 128, 1, 4, 300},
                                        {kBF16, 256, 1, 1, 37},
                                        {kBF16, 512, 1, 1, 21},
                                        {kF16, 64, 1, 1, 37},
                                        {kF16, 80, 1, 2, 37},
                                        {kF32, 40, 1, 2, 37},
                                        {kF32, 128, 1, 1, 21},
                                        {kBF16, 128, 1, 1, 70, 0, kFp8},
                                        {kBF16, 128, 1, 1, 70, 0, kInt4},
                                        {kBF16, 64, 1, 1, 70, 0, kPq},
                                        {kBF16, 32, 2, 1, 70, 0, kExact, false},
                                        {kF32, 32, 2, 1, 45, 0, kExact, false},
                                        {.dtype = kBF16,
                                         .head_size = 32,
                                         .kv_heads = 1,
                                         .group = 2,
                                         .tokens = 75,
                                         .window = 20,
                                         .is_span = true}};
  if (subject.is_thorough) {
    shapes.insert(shapes.end(), {{kBF16, 10, 2, 11, 31},
                                 {kBF16, 32, 1, 2, 4200},
                                 {kF16, 200, 1, 1, 45},
                                 {kF16, 288, 1, 1, 45},
                                 {kF32, 256, 1, 1, 19},
                                 {kF32, 512, 1, 1, 19}});
    for (const KvFormat format : {kFp8, kInt4, kPq}) {
      for (const int size : {48, 256, 288}) shapes.push_back({kBF16, size, 1, 1, 66, 0, format});
      for (const int size : {7, 80, 200, 288}) shapes.push_back({kF16, size, 1, 2, 97, 50, format});
    }
  }
  Cases cases;
  for (const AttentionShape& shape : shapes) {
    const char* format = std::array{"exact", "fp8", "int4", "pq"}[static_cast<int>(shape.format)];
    const int prefill_tokens = std::min(shape.tokens, subject.is_thorough ? 150 : 19);
    cases.push_back({fmt::format("{}attention, {} heads of {}, {} KV",
                                 shape.is_span     ? "an image's "
                                 : shape.is_causal ? ""
                                                   : "bidirectional ",
                                 name_of(shape.dtype), shape.head_size, format),
                     [=] { check_attention(subject, shape, prefill_tokens); }});
  }
  cases.push_back(
      {"attention with a cap and sinks", [=] {
         for (const DType dtype : {kBF16, kF32}) {
           check_attention(subject, {dtype, 64, 2, 2, 37, 0, kExact, true, 1.5F, true}, 9);
         }
       }});
  cases.push_back({"latent attention", [=] {
                     for (const DType dtype : {kBF16, kF16, kF32}) {
                       const int size = subject.is_thorough ? 576 : 128;
                       check_attention(subject,
                                       {.dtype = dtype,
                                        .head_size = size,
                                        .kv_heads = 1,
                                        .group = 2,
                                        .tokens = 35,
                                        .is_latent = true},
                                       2);
                     }
                   }});
  return cases;
}

Cases delta_cases(const Subject& subject) {
  return {{"delta rule", [=] {
             check_delta(subject, {1, 2, 37, 19, 3}, 70);
             check_delta(subject, {2, 4, 8, 8, 2, true}, 3);
             check_delta(subject,
                         {.key_heads = 1,
                          .value_heads = 2,
                          .key_size = 9,
                          .value_size = 40,
                          .taps = 4,
                          .is_mamba = true},
                         19);
             check_delta(subject, {1, 1, 128, 128, 4}, subject.is_thorough ? 150 : 3);
           }}};
}

Cases sampling_cases(const Subject& subject) {
  return {{"sampling", [=] {
             check_sampling(subject, subject.device->is_gpu() ? 9001 : 1001);
             if (subject.is_thorough) check_sampling(subject, 77);
             if (subject.is_thorough) check_sampling(subject, 151'937);
           }}};
}

void check_reductions(const Subject& subject) {
  constexpr int kWidth = 77;
  const std::vector<float> values = random_values("x", 1, kWidth);
  const DeviceRows x(*subject.device, DType::kF32, values, kWidth);
  const DeviceRows out(*subject.device, DType::kF32, 2, 1);
  kernels::reduce(*subject.device, {*x, out->slice(0, 1), Reduction::kSum});
  kernels::reduce(*subject.device, {*x, out->slice(1, 1), Reduction::kMax});
  const std::array expected = {std::accumulate(values.begin(), values.end(), 0.0),
                               double{std::ranges::max(values)}};
  expect_close("the sum and the maximum", out.download(), expected, kF32Tolerance);
}

Cases row_cases(const Subject& subject) {
  return {{"activations", [=] { check_activations(subject); }},
          {"reductions", [=] { check_reductions(subject); }},
          {"RMSNorm", [=] { check_norms(subject); }},
          {"LayerNorm", [=] { check_layer_norm(subject); }},
          {"pooling", [=] { check_pooling(subject); }},
          {"low-rank updates", [=] { check_low_rank(subject); }},
          {"RoPE", [=] { check_rope(subject); }},
          {"joining heads", [=] { check_joined_heads(subject); }},
          {"experts' biases and clamped gate", [=] { check_biased_gate(subject); }},
          {"top-k among groups", [=] { check_grouped_routing(subject); }},
          {"top-k and combine", [=] { check_routing(subject); }}};
}

}  // namespace tare::checks
