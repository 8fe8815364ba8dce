// A request's answer depends on the request alone. Log-probabilities are compared bit for bit.
#include <gtest/gtest.h>

#include <bit>
#include <map>

#include "llm/runtime/loaded_model.h"
#include "llm/tiny_model.h"

namespace tare {
namespace {

/// Fills each page with NaNs just before a sequence first writes to it, as if it had been while
/// free.
class PoisonedModel : public LoadedModel {
 public:
  using LoadedModel::LoadedModel;

  void launch(std::span<const Segment> segments) override {
    for (const Segment& segment : segments) {
      const size_t tables = loop_options().pool.layout.tables();
      for (const int32_t page : segment.pages.subspan(pages_for(segment.position) * tables)) {
        device().upload(kv().page(page), std::vector(kv().page_bytes(), std::byte{0xff}));
      }
    }
    for (int page = 0; poisons_unlisted && page < loop_options().pool.pages; ++page) {
      if (std::ranges::count(segments[0].pages, page) == 0)
        device().upload(kv().page(page), std::vector(kv().page_bytes(), std::byte{0xff}));
    }
    steps_ahead += segments[0].tokens[0] < 0 ? 1 : 0;
    LoadedModel::launch(segments);
  }

  /// For one request at a time, without the cache: then whatever a step does not list is free.
  bool poisons_unlisted = false;
  int steps_ahead = 0;
};

struct PoisonedEngine {
  PoisonedEngine(const std::string& shape, const EngineOptions& options)
      : model(random_model(shape), options), loop(model, model.loop_options()) {}

  PoisonedModel model;
  Loop loop;
};

/// Each token, with the bits of its log-probability.
using Answer = std::vector<std::pair<Token, uint32_t>>;

Answer answer_of(Generation& generation) {
  Answer answer;
  for (const Logprobs& each : generation.wait().logprobs) {
    answer.emplace_back(each.chosen.token, std::bit_cast<uint32_t>(each.chosen.logprob));
  }
  return answer;
}

template <class AnyEngine>
std::vector<Answer> answers_of(AnyEngine& engine, const std::vector<Request>& requests) {
  std::vector<Answer> answers;
  for (Generation& each : engine.submit_all(requests)) answers.push_back(answer_of(each));
  return answers;
}

template <class AnyEngine>
std::vector<float> logits_of(AnyEngine& engine, const std::vector<Token>& tokens) {
  std::vector<float> logits(tokens.size() * kTinyVocabulary);
  engine.logits(tokens, logits);
  return logits;
}

Request request_for(std::vector<Token> prompt, int tokens, const Sampling& sampling = {}) {
  return {.prompt = std::move(prompt),
          .max_tokens = tokens,
          .sampling = sampling,
          .ignore_eos = true,
          .logprobs = 0};
}

/// The greedy answer of a runner that has one block table, and gives back no page.
Answer answer_with_whole_pages(const std::string& shape, const EngineOptions& options,
                               const Request& request) {
  const auto device = dev::open(options.device).device;
  Runner runner(*device, random_model(shape).graph, {}, {options.kv});
  const std::vector<int32_t> pages = {0, 1, 2, 3};
  const auto copies = std::span(pages).first(options.kv == KvFormat::kExact ? 0 : 4);
  runner.reserve(
      {.tokens = 128, .outputs = 1, .pages = 4, .copies = static_cast<int>(copies.size())});
  const SamplingParams params{.alternatives = 0};
  std::vector<Token> tokens = request.prompt;
  Answer answer;
  for (int position = 0; std::ssize(answer) < request.max_tokens;) {
    const Segment segment{tokens, position, pages, position == 0, {&params, 1}, copies};
    const SampledToken pick = runner.step({&segment, 1})[0];
    answer.emplace_back(pick.token, std::bit_cast<uint32_t>(pick.logprob));
    position += static_cast<int>(tokens.size());
    tokens = {pick.token};
  }
  return answer;
}

/// The first answer crosses into a second page, and the second into a third.
std::vector<Request> requests() {
  return {request_for(random_tokens(27, 1), 8),
          request_for(random_tokens(60, 2), 7, {.temperature = 1, .top_p = 0.9F, .seed = 5}),
          request_for(random_tokens(3, 3), 4,
                      {.temperature = 2, .top_k = 20, .repetition_penalty = 1.2F, .seed = 6})};
}

class SameTokens : public testing::TestWithParam<Device> {
 protected:
  void SetUp() override {
    options.device = {.device = GetParam(), .threads = 1, .deterministic = true};
    if (GetParam() == Device::kCpu) return;
    try {
      dev::open(options.device);
    } catch (const Error& error) {
      GTEST_SKIP() << error.what();
    }
  }

  /// The answers to `requests`, one at a time, in whole prompts, with no cache and no poison.
  static const std::vector<Answer>& alone() {
    static std::map<Device, std::vector<Answer>> known;
    std::vector<Answer>& answers = known[GetParam()];
    if (answers.empty()) {
      Engine engine(RandomModel{tiny_shape()},
                    {.device = {.device = GetParam(), .threads = 1, .deterministic = true},
                     .max_sequences = 1,
                     .prefix_cache = false,
                     .draft = Draft::kNone});
      answers = answers_of(engine, requests());
    }
    return answers;
  }

  EngineOptions options{.max_sequences = 4};
};

TEST_P(SameTokens, InACrowdAndFromTheCache) {
  PoisonedEngine engine(tiny_shape(), options);
  ASSERT_EQ(alone()[0].size(), 8);
  EXPECT_EQ(answers_of(engine.loop, requests()), alone());
  EXPECT_EQ(answers_of(engine.loop, requests()), alone());
  EXPECT_EQ(engine.loop.stats().cached_tokens, kPageTokens);
  EXPECT_EQ(engine.loop.stats().used_pages, 0);
}

TEST_P(SameTokens, ByDefaultInACrowdInChunksAndAfterAnEarlierTurn) {
  options.device.deterministic = false;
  Engine plain(RandomModel{tiny_shape()},
               {.device = options.device, .max_sequences = 1, .prefix_cache = false});
  const std::vector<Answer> expected = answers_of(plain, requests());
  options.step_tokens = 19;
  PoisonedEngine engine(tiny_shape(), options);
  EXPECT_EQ(answers_of(engine.loop, requests()), expected);

  // Its second page was filled by a step of decoding, whose bits a GPU's prefill does not give.
  Request next_turn = requests()[1];
  for (const auto& [token, bits] : expected[1]) next_turn.prompt.push_back(token);
  next_turn.max_tokens = 2;
  EXPECT_EQ(answers_of(engine.loop, {next_turn}), answers_of(plain, {next_turn}));
  EXPECT_EQ(engine.loop.stats().cached_tokens, (GetParam() == Device::kCpu ? 2 : 1) * kPageTokens);
  EXPECT_EQ(engine.loop.stats().used_pages, 0);
}

TEST_P(SameTokens, WhenStepsAreLaunchedBeforeTheirTokensAreKnown) {
  const std::string shape = tiny_window_shape(2);
  options.draft = Draft::kNone;
  std::vector<Request> two = {request_for(random_tokens(28, 1), 9, {.temperature = 1, .seed = 1}),
                              request_for(random_tokens(3, 2), 9, {.temperature = 1, .seed = 2})};
  PoisonedModel model(random_model(shape), options);
  LoopOptions waiting = model.loop_options();
  waiting.runs_ahead = false;
  std::vector<Answer> expected;
  {
    Loop loop(model, waiting);
    expected = answers_of(loop, two);
  }
  two[1].stop_tokens = {expected[1][3].first};
  expected[1].resize(
      std::ranges::find(expected[1], two[1].stop_tokens[0], &Answer::value_type::first) -
      expected[1].begin() + 1);
  Loop loop(model, model.loop_options());
  EXPECT_EQ(answers_of(loop, two), expected);
  EXPECT_EQ(model.steps_ahead >= 5, GetParam() == Device::kCuda);
}

TEST_P(SameTokens, InChunksFromDenseWeightsOnMoreThreads) {
  options.step_tokens = 19;
  options.device.weights = Weights::kDense;
  options.device.threads = 3;
  PoisonedEngine engine(tiny_shape(), options);
  EXPECT_EQ(answers_of(engine.loop, requests()), alone());
}

TEST_P(SameTokens, AfterPreemption) {
  const int64_t token_bytes = Engine(RandomModel{tiny_shape()}, options).info().kv_bytes_per_token;
  options.kv_bytes = token_bytes * kPageTokens * 4;
  options.prefix_cache = false;
  PoisonedEngine engine(tiny_shape(), options);
  EXPECT_EQ(answers_of(engine.loop, requests()), alone());
  EXPECT_GT(engine.loop.stats().preemptions, 0);
  EXPECT_EQ(engine.loop.stats().used_pages, 0);
}

TEST_P(SameTokens, WhetherATokenWasGeneratedOrGivenInPieces) {
  PoisonedEngine engine(tiny_shape(), options);
  Request request = requests()[0];
  request.max_tokens = 2;
  request.open_prompt = true;
  Generation generation = engine.loop.submit(request);
  for (int i = 0; i < 6; ++i) generation.append({&alone()[0][i].first, 1});
  generation.close_prompt();
  EXPECT_EQ(answer_of(generation), Answer(alone()[0].begin() + 6, alone()[0].end()));
}

TEST_P(SameTokens, LogitsFromLosslessWeightsWholeAndDenseOnesInChunks) {
  Engine lossless(RandomModel{tiny_shape()}, options);
  options.step_tokens = 13;
  options.device.weights = Weights::kDense;
  PoisonedEngine dense(tiny_shape(), options);
  EXPECT_LT(lossless.info().weight_bytes, dense.model.info().weight_bytes);
  EXPECT_EQ(logits_of(lossless, random_tokens(35, 4)), logits_of(dense.loop, random_tokens(35, 4)));
}

/// Requests whose sampling parameters change with every token. Bias keeps them to a few tokens,
/// which repeat.
std::vector<Request> repetitive_requests() {
  Sampling few{.logit_bias = {{3, 30}, {4, 30}, {5, 30}}};
  std::vector<Request> all = {request_for(random_tokens(26, 1), 12, few)};
  few.temperature = 0.7F;
  few.seed = 7;
  few.frequency_penalty = 0.4F;
  few.presence_penalty = 0.3F;
  few.repetition_penalty = 1.05F;
  all.push_back(request_for(random_tokens(63, 2), 20, few));
  // It stops as soon as it may.
  all.push_back(request_for(random_tokens(3, 3), 20, {.logit_bias = {{3, 30}, {9, 60}}}));
  all.back().stop_tokens = {9};
  all.back().min_tokens = 8;
  return all;
}

TEST_P(SameTokens, UnderEveryDraftSettingWithPreemptionAndTheCache) {
  const std::string shape = tiny_shape(0, 1);
  options.draft = Draft::kNone;
  Engine plain(RandomModel{shape}, options);
  const std::vector<Answer> expected = answers_of(plain, repetitive_requests());
  ASSERT_EQ(expected[2].size(), 9);

  options.kv_bytes = plain.info().kv_bytes_per_token * kPageTokens * 4;
  for (const Draft draft : {Draft::kAuto, Draft::kNgram, Draft::kSelf}) {
    options.draft = draft;
    PoisonedEngine engine(shape, options);
    EXPECT_EQ(engine.model.info().draft_bytes > 0, draft == Draft::kSelf);
    EXPECT_EQ(answers_of(engine.loop, repetitive_requests()), expected);
    if (draft == Draft::kAuto) continue;

    // This prompt shares a page that was filled by a step of decoding.
    Request longer = repetitive_requests()[1];
    for (const auto& [token, bits] : expected[1]) longer.prompt.push_back(token);
    longer.max_tokens = 2;
    EXPECT_EQ(answers_of(engine.loop, {longer}), answers_of(plain, {longer}));
    const EngineStats stats = engine.loop.stats();
    EXPECT_GT(stats.accepted_tokens, 0);
    EXPECT_GT(stats.preemptions, 0);
    EXPECT_GE(stats.cached_tokens, 2 * kPageTokens);
    EXPECT_EQ(stats.used_pages, 0);
  }
}

TEST_P(SameTokens, InEachFamilyWithItsOwnKindOfLayer) {
  // Phi's second request outgrows its short rope while it is answered.
  for (
      const char* own : {
          R"("model_type": "phi3", "partial_rotary_factor": 0.125, "original_max_position_embeddings": 64,
              "rope_scaling": {"type": "longrope", "short_factor": [1, 1], "long_factor": [2, 5]})",
          R"("model_type": "smollm3", "no_rope_layer_interval": 2)",
          R"("model_type": "gemma4_text", "global_head_dim": 64, "num_kv_shared_layers": 1,
              "layer_types": ["full_attention", "full_attention"], "hidden_size_per_layer_input": 8,
              "vocab_size_per_layer_input": 100)"}) {
    const std::string shape = fmt::format(
        R"({{"vocab_size": {}, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2,
             "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32,
             "max_position_embeddings": 128, {}}})",
        kTinyVocabulary, own);
    const std::vector<Request> two = {repetitive_requests()[0], requests()[1]};
    Engine plain(RandomModel{shape}, {.device = options.device,
                                      .max_sequences = 1,
                                      .prefix_cache = false,
                                      .draft = Draft::kNone});
    PoisonedEngine engine(shape,
                          {.device = options.device, .step_tokens = 19, .draft = Draft::kNgram});
    EXPECT_EQ(answers_of(engine.loop, two), answers_of(plain, two)) << own;
    EXPECT_EQ(engine.loop.stats().used_pages, 0);
  }
}

void check_drafts_chunks_preemption_and_cache(const std::string& shape, EngineOptions options) {
  Engine plain(
      RandomModel{shape},
      {.device = options.device, .max_sequences = 1, .prefix_cache = false, .draft = Draft::kNone});
  const std::vector<Answer> expected = answers_of(plain, repetitive_requests());
  Request longer = repetitive_requests()[1];
  for (const auto& [token, bits] : expected[1]) longer.prompt.push_back(token);
  longer.max_tokens = 2;
  const std::vector<Answer> expected_longer = answers_of(plain, {longer});

  options.step_tokens = 19;
  options.device.threads = 3;
  options.device.weights = Weights::kDense;
  for (const Draft draft : {Draft::kNgram, Draft::kSelf}) {
    options.draft = draft;
    PoisonedModel model(random_model(shape), options);
    LoopOptions cramped = model.loop_options();
    cramped.pool.pages = 4;
    Loop loop(model, cramped);
    EXPECT_EQ(answers_of(loop, repetitive_requests()), expected);
    const EngineStats stats = loop.stats();
    EXPECT_GT(stats.accepted_tokens, 0);
    EXPECT_GT(stats.preemptions, 0);
    // It goes on from a snapshot that a step of decoding took.
    EXPECT_EQ(answers_of(loop, {longer}), expected_longer);
    EXPECT_EQ(loop.stats().cached_tokens - stats.cached_tokens, 2 * kPageTokens);
  }
}

TEST_P(SameTokens, WithRecurrentLayersUnderDraftsChunksPreemptionAndTheCache) {
  // The emulator is slow, so it leaves the experts to their own tests.
  check_drafts_chunks_preemption_and_cache(tiny_recurrent_shape(GetParam() == Device::kCpu),
                                           options);
}

TEST_P(SameTokens, WithMambaUnderDraftsChunksPreemptionAndTheCache) {
  check_drafts_chunks_preemption_and_cache(tiny_mamba_shape(), options);
}

TEST_P(SameTokens, RecurrentLayersAndSharedExpertsGiveTheLogitsOfTheCpu) {
  for (const RandomModel& model :
       {RandomModel{tiny_recurrent_shape(true)}, RandomModel{tiny_mamba_shape()}}) {
    Engine cpu(model, {.device = {.device = Device::kCpu, .threads = 2}, .step_tokens = 1});
    Engine engine(model, options);
    const std::vector<float> expected = logits_of(cpu, random_tokens(6, 1));
    const std::vector<float> found = logits_of(engine, random_tokens(6, 1));
    for (size_t i = 0; i < found.size(); ++i) {
      ASSERT_NEAR(found[i], expected[i], GetParam() == Device::kCpu ? 0 : 0.05) << i;
    }
  }
}

// With one layer, a token's logits depend on exactly the tokens in its window.
TEST_P(SameTokens, AtTheEdgeOfAWindowChunkedAndCached) {
  constexpr int kWindow = 34;
  const std::string shape = tiny_shape(kWindow, 1);
  const auto around_the_edge = [](const std::vector<Token>& tokens) {
    std::vector<Request> requests;
    for (const int length : {kWindow - 1, kWindow, kWindow + 1}) {
      requests.push_back(request_for({tokens.begin(), tokens.begin() + length}, 1));
    }
    return requests;
  };
  std::vector<Token> tokens = random_tokens(kWindow + 1, 5);
  options.prefix_cache = false;
  Engine whole(RandomModel{shape}, options);
  const std::vector<Answer> expected = answers_of(whole, around_the_edge(tokens));

  options.prefix_cache = true;
  options.step_tokens = 11;
  PoisonedEngine chunked(shape, options);
  EXPECT_EQ(answers_of(chunked.loop, around_the_edge(tokens)), expected);
  EXPECT_EQ(chunked.loop.stats().cached_tokens, 2 * kPageTokens);

  tokens[0] ^= 1;
  const std::vector<Answer> changed = answers_of(chunked.loop, around_the_edge(tokens));
  EXPECT_NE(changed[0], expected[0]);
  EXPECT_NE(changed[1], expected[1]);
  EXPECT_EQ(changed[2], expected[2]);
}

TEST_P(SameTokens, WhenWindowsGiveBackTheirPages) {
  const std::string shapes[] = {
      tiny_window_shape(), tiny_shape(20, 1),
      R"({"model_type": "gemma4_text", "vocab_size": 100, "hidden_size": 32, "intermediate_size": 32,
          "num_hidden_layers": 5, "num_attention_heads": 1, "num_key_value_heads": 1,
          "head_dim": 32, "global_head_dim": 64, "num_kv_shared_layers": 2,
          "hidden_size_per_layer_input": 0,
          "layer_types": ["sliding_attention", "sliding_attention", "full_attention",
                          "sliding_attention", "full_attention"],
          "sliding_window": 20, "max_position_embeddings": 512})"};
  const std::vector<Request> one = {request_for(random_tokens(92, 1), 6)};
  // The emulator is slow, so it takes only the first shape.
  for (const std::string& shape : std::span(shapes).first(GetParam() == Device::kCpu ? 3 : 1)) {
    for (const KvFormat kv : {KvFormat::kExact, KvFormat::kInt4}) {
      SCOPED_TRACE(shape);
      EngineOptions own{.device = options.device, .max_sequences = 1, .step_tokens = 40, .kv = kv};
      own.prefix_cache = false;
      own.draft = Draft::kNone;
      const std::vector<Answer> expected = {answer_with_whole_pages(shape, own, one[0])};
      own.draft = GetParam() == Device::kCpu ? Draft::kSelf : Draft::kNone;
      PoisonedEngine engine(shape, own);
      ASSERT_GT(engine.model.loop_options().pool.layout.window_tables, 0);
      engine.model.poisons_unlisted = true;
      EXPECT_EQ(answers_of(engine.loop, one), expected);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Cpu, SameTokens, testing::Values(Device::kCpu));
INSTANTIATE_TEST_SUITE_P(Cuda, SameTokens, testing::Values(Device::kCuda));

}  // namespace
}  // namespace tare
