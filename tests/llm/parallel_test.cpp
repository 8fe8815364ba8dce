// A model across ranks, which are threads here, beside the same model on one.
#include "tare/parallel.h"

#include <thread>

#include "emulator/memory.h"
#include "kernels/harness.h"
#include "llm/parallel/shard.h"
#include "llm/tiny_model.h"
#include "support/errors.h"

namespace tare {
namespace {

/// Six heads in three groups, which two ranks cannot share equally.
RandomModel shape_of(std::string_view family, bool tied, int kv_heads = 3) {
  return {fmt::format(
      R"({{"model_type": "{}", "vocab_size": {}, "hidden_size": 96, "intermediate_size": 200,
           "num_hidden_layers": 1, "num_attention_heads": 6, "num_key_value_heads": {},
           "head_dim": 32, "max_position_embeddings": 128, "tie_word_embeddings": {},
           "torch_dtype": "float32", "initializer_range": 0.1}})",
      family, kTinyVocabulary, kv_heads, tied)};
}

RandomModel mixture_of(int experts) {
  return {fmt::format(
      R"({{"model_type": "mixtral", "vocab_size": {}, "hidden_size": 96, "intermediate_size": 160,
           "num_hidden_layers": 3, "num_attention_heads": 3, "num_key_value_heads": 3,
           "num_local_experts": {}, "num_experts_per_tok": 2, "max_position_embeddings": 128,
           "torch_dtype": "float32", "initializer_range": 0.1}})",
      kTinyVocabulary, experts)};
}

class Ranks : public OnTarget {
 protected:
  static EngineOptions options_for(std::shared_ptr<comm::Transport> ranks) {
    return {.device = {on_gpu() ? Device::kCuda : Device::kCpu, 1, Weights::kLossless, true},
            .max_sequences = 4,
            .ranks = std::move(ranks)};
  }

  /// Calls `use` with rank 0's engine.
  static void lead(const RandomModel& model, int size, const std::function<void(Engine&)>& use,
                   double timeout = 100, KvFormat kv = KvFormat::kExact,
                   Draft draft = Draft::kAuto) {
    const auto transports = comm::open_threads(size);
    const auto options_of = [&](int rank) {
      EngineOptions options = options_for(transports[rank]);
      options.rank_timeout = timeout;
      options.kv = kv;
      options.draft = draft;
      return options;
    };
    std::vector<std::jthread> followers;
    for (int rank = 1; rank < size; ++rank) {
      followers.emplace_back([&, rank] { EXPECT_NO_THROW(follow(model, options_of(rank))); });
    }
    Engine engine(model, options_of(0));
    use(engine);
  }

  static std::vector<float> logits_of(Engine& engine) {
    const std::vector<Token> tokens = random_tokens(on_gpu() ? 3 : 70, 1);
    std::vector<float> logits(tokens.size() * kTinyVocabulary);
    engine.logits(tokens, logits);
    return logits;
  }
};

TEST_P(Ranks, GiveTheLogitsOfOneAndEachHoldsAShare) {
  for (const auto& [family, tied, size] :
       {std::tuple{"qwen2", true, 2}, {"qwen3", false, 3}, {"gemma3_text", true, 4}}) {
    if (on_gpu() && size > 2) continue;
    SCOPED_TRACE(family);
    Engine whole(shape_of(family, tied), options_for(nullptr));
    const std::vector<float> expected = logits_of(whole);
    lead(shape_of(family, tied), size, [&, size = size](Engine& engine) {
      EXPECT_TRUE(is_close(logits_of(engine), std::vector<double>(expected.begin(), expected.end()),
                           on_gpu() ? 1e-3 : 1e-5));
      EXPECT_LT(engine.info().dense_bytes, 0.65 * whole.info().dense_bytes);
      // Three KV heads stay whole among four ranks.
      EXPECT_EQ(
          std::ranges::count_if(engine.info().notes,
                                [](const auto& note) { return note.ends_with("holds them"); }),
          size == 4 ? 1 : 0);
    });
  }
}

TEST_P(Ranks, EachHoldTheirOwnExpertsEvenIfSomeHaveNone) {
  for (const auto& [experts, size] : {std::pair{5, 2}, {2, 3}}) {
    if (on_gpu() && size > 2) continue;
    Engine whole(mixture_of(experts), options_for(nullptr));
    const std::vector<float> expected = logits_of(whole);
    lead(mixture_of(experts), size, [&](Engine& engine) {
      const std::vector<float> found = logits_of(engine);
      EXPECT_TRUE(is_close(found, std::vector<double>(expected.begin(), expected.end()),
                           on_gpu() ? 1e-3 : 1e-5));
      EXPECT_LT(engine.info().dense_bytes, 0.55 * whole.info().dense_bytes);
      // The scheduler goes on to other numbers of chunks.
      for (int again = 0; again < (on_gpu() ? 0 : 3); ++again) EXPECT_EQ(logits_of(engine), found);
    });
  }
}

TEST_P(Ranks, TakeTheirMachinesGpusInTurnAndShareOneEqually) {
  if (!on_gpu() || emulator::memory == nullptr) return;
  // Rank 1 asks for too much, and the refusal says how many gigabytes it has.
  const auto room_with = [&](const char* visible) {
    setenv("CUDA_VISIBLE_DEVICES", visible, 1);
    const auto transports = comm::open_threads(2);
    EngineOptions greedy = options_for(transports[1]);
    greedy.kv_bytes = int64_t{1} << 40;
    const std::jthread follower([&] { EXPECT_THROW(follow(mixture_of(4), greedy), Error); });
    std::string why;
    try {
      const Engine engine(mixture_of(4), options_for(transports[0]));
    } catch (const Error& error) {
      why = error.what();
    }
    unsetenv("CUDA_VISIBLE_DEVICES");
    return std::stod(why.substr(why.find("GPU has ") + 8));
  };
  const double size = static_cast<double>(emulator::memory().size) / 1e9;
  EXPECT_NEAR(room_with("0"), size / 2, 1);
  EXPECT_NEAR(room_with("0,1"), size, 1);
}

TEST_P(Ranks, AnswerAlikeAloneAndInABatchAndAfterAPause) {
  if (on_gpu()) return;
  std::chrono::milliseconds pause(2300);  // Longer than the timeout.
  const auto use = [&](Engine& engine) {
    std::vector<Request> requests;
    for (unsigned seed = 0; seed < 4; ++seed) {
      requests.push_back({.prompt = random_tokens(100, seed), .max_tokens = 12, .logprobs = 0});
      requests.back().sampling.seed = seed;
    }
    std::vector<Generation> batch = engine.submit_all(requests);
    std::vector<Output> together;
    together.reserve(batch.size());
    for (Generation& generation : batch) together.push_back(generation.wait());
    std::this_thread::sleep_for(pause);
    for (size_t i = 0; i < requests.size(); ++i) {
      const Output alone = engine.generate(requests[i]);
      ASSERT_EQ(alone.tokens.size(), 12) << alone.error;
      EXPECT_EQ(alone.tokens, together[i].tokens);
      EXPECT_EQ(alone.logprobs.back().chosen.logprob, together[i].logprobs.back().chosen.logprob);
    }
  };
  lead(shape_of("llama", true), 3, use, 2, KvFormat::kFp8);
  pause = {};
  lead(mixture_of(4), 3, use);
}

TEST_P(Ranks, EachKeepRecurrentStateAndItsSnapshots) {
  if (on_gpu()) return;
  const RandomModel model{tiny_recurrent_shape()};
  const Request request{.prompt = random_tokens(70, 1),
                        .max_tokens = 30,
                        .sampling = {.temperature = 0},
                        .logprobs = 0};
  const Output expected = Engine(model, options_for(nullptr)).generate(request);
  lead(model, 2, [&](Engine& engine) {
    for (const int cached : {0, 64}) {
      const Output found = engine.generate(request);
      ASSERT_EQ(found.tokens, expected.tokens);
      EXPECT_EQ(found.usage.cached_tokens, cached);
      EXPECT_NEAR(found.logprobs.back().chosen.logprob, expected.logprobs.back().chosen.logprob,
                  1e-3);
    }
  });
}

TEST_P(Ranks, DraftWithTheirOwnShardsAndChangeNoBit) {
  const Request request{.prompt = random_tokens(on_gpu() ? 3 : 40, 1),
                        .max_tokens = on_gpu() ? 4 : 40,
                        .sampling = {.temperature = 0},
                        .logprobs = 0};
  for (const RandomModel& model :
       {shape_of("llama", true), mixture_of(5), RandomModel{tiny_mamba_shape()}}) {
    std::vector<Output> outputs;
    for (const Draft draft : {Draft::kNone, Draft::kSelf}) {
      const auto use = [&](Engine& engine) {
        outputs.push_back(engine.generate(request));
        EXPECT_EQ(engine.info().draft_bytes > 0, draft == Draft::kSelf);
      };
      lead(model, 2, use, 100, KvFormat::kExact, draft);
    }
    ASSERT_EQ(outputs[1].tokens, outputs[0].tokens) << outputs[1].error;
    EXPECT_EQ(outputs[1].logprobs.back().chosen.logprob, outputs[0].logprobs.back().chosen.logprob);
    // Drafts from anything but the sum of both shards would seldom be right.
    EXPECT_GE(outputs[1].usage.accepted_tokens, *request.max_tokens / 4);
    if (on_gpu()) break;
  }
}

TEST_P(Ranks, AllFailIfTheirModelsDifferOrOneCannotLoad) {
  for (const bool differs : {true, false}) {
    const auto transports = comm::open_threads(2);
    const char* why = differs ? "rank 1 has another model" : "9999";
    const std::jthread follower([&] {
      EngineOptions options = options_for(transports[1]);
      if (!differs) options.max_context = 9999;
      EXPECT_TRUE(fails_with([&] { follow(shape_of("llama", differs), options); }, {why}));
    });
    EXPECT_TRUE(fails_with([&] { Engine(shape_of("llama", false), options_for(transports[0])); },
                           {"rank 1", why}));
  }
  const auto transports = comm::open_threads(2);
  const std::jthread follower([&] {
    EXPECT_TRUE(fails_with([&] { follow(shape_of("llama", true), options_for(transports[1])); },
                           {"draft self"}));
  });
  EngineOptions options = options_for(transports[0]);
  options.draft = Draft::kSelf;
  EXPECT_TRUE(fails_with([&] { Engine(shape_of("llama", true), options); }, {"draft self"}));
}

TEST(Sharding, LeavesWholeWhatMeetsAnUnknownOperation) {
  struct Open : TokenGraph {
    using TokenGraph::append;
  };
  const std::vector<std::byte> zeros(128 * 128 * 4);
  for (const bool is_known : {true, false}) {
    Open graph;
    Value x = graph.linear(graph.input(128), Tensor("up", DType::kF32, {128, 128}, zeros));
    x = is_known ? graph.scale(x, 2) : graph.append({op::Collective{"mystery"}, {x}, {{{128}}}});
    graph.linear(x, Tensor("down", DType::kF32, {128, 128}, zeros));
    Exchange exchange(0, 2);
    EXPECT_EQ(shard_graph(graph, exchange).replicated,
              is_known ? 0 : 0.5);  // The last is cut in rows.
  }
}

INSTANTIATE_TEST_SUITE_P(Parallel, Ranks,
                         testing::Values(all_targets().front(), all_targets().back()),
                         name_of_target);

}  // namespace
}  // namespace tare
