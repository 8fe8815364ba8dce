// How the steps of a busy engine are shared.
#include <gtest/gtest.h>

#include <future>

#include "llm/fake_model.h"

namespace tare {
namespace {

LoopOptions busy_options(int pages = 400) {
  LoopOptions options = fake_options(pages, 1024);
  options.step.budget.tokens = 64;
  return options;
}

/// Each is a group of its own, unless `group` is given.
std::vector<Request> load_of(int count, int length, int tokens, uint64_t group = 0) {
  std::vector<Request> load;
  load.reserve(count);
  for (int i = 0; i < count; ++i) {
    load.push_back({.prompt = prompt_of(length, i + 10),
                    .max_tokens = tokens,
                    .group = group > 0 ? group : i + 1});
  }
  return load;
}

/// The steps that begin after `late` was submitted, during step `when`, up to its first token.
int steps_behind(const std::vector<Request>& load, Request late, int when,
                 const LoopOptions& options = busy_options(), const Request& earlier = {}) {
  late.max_tokens = 1;
  std::optional<Generation> generation;
  std::promise<int> waited;
  int step = 0;
  FakeEngine engine(options);
  if (!earlier.prompt.empty()) engine.generate(earlier);
  engine.model.on_step = [&](auto, auto) {
    if (++step == when) generation = engine.loop.submit(late);
    if (const auto pending = generation ? generation->poll() : std::nullopt) {
      EXPECT_EQ(pending->tokens, fake_answer(late.prompt, 1));
      generation.reset();
      waited.set_value(step - when - 1);
    }
  };
  const std::vector<Generation> running = engine.loop.submit_all(load);
  return waited.get_future().get();
}

TEST(Scheduler, AShortPromptRunsInTheNextStepBehindAnyLoad) {
  const std::pair<const char*, std::vector<Request>> loads[] = {
      {"one long prompt", load_of(1, 1000, 20)},
      {"many long prompts", load_of(100, 1000, 20)},
      {"a batch of long prompts", load_of(100, 1000, 20, 1)},
      {"a batch of tiny prompts", load_of(1024, 1, 1, 1)},
      {"a batch of long answers", load_of(1024, 5, 900, 1)},
      {"many answers to one prompt", std::vector<Request>(128, {.prompt = prompt_of(100)})}};
  LoopOptions lossy = busy_options();
  lossy.pool.sequence_slots = 2;
  LoopOptions ahead = busy_options();
  ahead.runs_ahead = true;
  for (const auto& [name, load] : loads) {
    for (const LoopOptions& options : {busy_options(), busy_options(34), lossy, ahead}) {
      for (const int when : {1, 2, 12}) {
        EXPECT_EQ(steps_behind(load, {.prompt = prompt_of(20, 1)}, when, options), 1)
            << name << ", from step " << when << ", in " << options.pool.pages << " pages";
      }
    }
  }
}

TEST(Scheduler, APromptIsShortIfMostOfItIsCached) {
  const Request turn{.prompt = prompt_of(990, 1), .max_tokens = 1};
  EXPECT_EQ(
      steps_behind(load_of(4, 700, 1), {.prompt = prompt_of(1000, 1)}, 2, busy_options(), turn), 1);
}

TEST(Scheduler, ALongPromptKeepsAQuarterOfEachStepAmongShortOnes) {
  std::vector<Request> load = load_of(300, 30, 1);
  load[0].prompt = prompt_of(1000);
  int reached = 0;
  FakeEngine engine(busy_options());
  engine.model.on_step = [&](std::span<const Segment> segments, auto) {
    if (reached == 1000) return;
    const auto own = std::ranges::find_if(segments, [&](const Segment& segment) {
      return segment.position == reached && (reached > 30 || segment.tokens.size() == 16);
    });
    ASSERT_NE(own, segments.end());
    EXPECT_GE(own->tokens.size(), std::min(16, 1000 - reached));
    reached += static_cast<int>(own->tokens.size());
  };
  EXPECT_EQ(engine.loop.submit_all(load)[0].wait().tokens, fake_answer(load[0].prompt, 1));
  EXPECT_GT(engine.loop.stats().generated_tokens, 50);
}

TEST(Scheduler, ALongPromptGetsItsPagesThoughShortOnesKeepComing) {
  std::vector<Request> load = load_of(400, 10, 20);
  load[5].prompt = prompt_of(1000);
  int finished_before = -1;
  FakeEngine engine(busy_options(32));
  engine.model.on_step = [&](std::span<const Segment> segments, auto) {
    if (std::ranges::count(segments, 1000, &Segment::position) == 0) return;
    finished_before = 400 - engine.loop.stats().queued;
  };
  for (Generation& each : engine.loop.submit_all(load)) each.wait();
  EXPECT_GT(finished_before, 0);
  EXPECT_LT(finished_before, 200);
}

TEST(Scheduler, PromptsThatShareAStepComputeTheirCommonPrefixOnce) {
  std::vector<Request> load = load_of(6, 0, 2);
  int own_tokens = 0;
  for (int i = 0; Request & request : load) {
    const std::vector<Token> own = prompt_of(300 - 50 * i, i + 1);
    request.prompt = joined(prompt_of(640), own);
    own_tokens += static_cast<int>(own.size());
    ++i;
  }
  int computed = 0;
  FakeEngine engine(busy_options());
  engine.model.on_step = [&](std::span<const Segment> segments, auto) {
    for (const Segment& segment : segments) {
      computed += segment.is_prompt ? static_cast<int>(segment.tokens.size()) : 0;
    }
  };
  for (Generation& each : engine.loop.submit_all(load)) each.wait();
  EXPECT_EQ(computed, 640 + own_tokens);
}

TEST(Scheduler, AnUrgentPromptTakesTheWholeStepAndAnyPages) {
  for (const int pages : {400, 32}) {
    const Request urgent{.prompt = prompt_of(128, 5), .priority = -1};
    EXPECT_EQ(steps_behind(load_of(100, 300, 200), urgent, 30, busy_options(pages)), 2);
  }
}

TEST(Scheduler, EveryPriorityGetsItsOwnAnswer) {
  FakeEngine engine(busy_options(40));
  std::vector<Request> load = load_of(30, 150, 60);
  for (int i = 0; i < std::ssize(load); ++i) load[i].priority = i * 7 % 4 - 1;
  std::vector<Generation> running = engine.loop.submit_all(load);
  for (size_t i = 0; i < load.size(); ++i) {
    EXPECT_EQ(running[i].wait().tokens, fake_answer(load[i].prompt, 60));
  }
}

/// A step takes 1, and `row_cost` for each row of background. Returns the mean of those rows.
double paced_rows(double row_cost) {
  Sequence decoding(1, {.prompt = {1}}, 100);
  PagePool pool(fake_options().pool);
  decoding.take_missing_pages(pool);
  decoding.open_pages(1, pool);
  EngineStats totals;
  decoding.advance(1, std::array{SampledToken{.token = 2}}, pool, totals);
  const std::vector<Token> tokens(1000);
  Pacer pacer;
  double rows = 0;
  constexpr int kSteps = 2000;
  for (int step = 0; step < kSteps; ++step) {
    const int allowed = pacer.allowance();
    pacer.begin(std::array{Chunk{&decoding, std::span(tokens).first(1)}},
                std::array{Chunk{nullptr, std::span(tokens).first(allowed)}});
    pacer.observe(1 + allowed * row_cost);
    rows += allowed;
  }
  return rows / kSteps;
}

TEST(Pacer, TheBackgroundTakesAboutAThirdMoreOfAnyDevice) {
  for (const double row_cost : {0.002, 0.05, 0.3, 1.0, 4.0}) {
    EXPECT_NEAR(paced_rows(row_cost) * row_cost, 0.3, 0.1) << row_cost;
  }
}

}  // namespace
}  // namespace tare
