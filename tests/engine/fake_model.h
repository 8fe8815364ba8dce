// A stand-in for a model, whose every result is a hash of what its KV pages hold.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "core/numeric.h"
#include "engine/loop.h"

namespace tare {

constexpr int kFakeVocabulary = 96;

inline uint64_t extend_hash(uint64_t hash, Token token) { return mix_bits(hash * 31 + token + 1); }

/// The allowed token that comes first, counting on from the hash.
inline Token fake_pick(uint64_t hash, const uint32_t* mask = nullptr) {
  for (int i = 0; i < kFakeVocabulary; ++i) {
    const auto token = static_cast<Token>((hash % kFakeVocabulary + i) % kFakeVocabulary);
    if (mask == nullptr || (mask[token / 32] >> token % 32 & 1) != 0) return token;
  }
  return Pick::kNoneAllowed;
}

inline float fake_score(uint64_t hash) { return -static_cast<float>(hash % 1000); }

/// What the model answers, worked out without any engine.
inline std::vector<Token> fake_answer(std::span<const Token> prompt, int count,
                                      const uint32_t* mask = nullptr) {
  uint64_t hash = std::accumulate(prompt.begin(), prompt.end(), uint64_t{0}, extend_hash);
  std::vector<Token> answer(count);
  for (Token& token : answer) {
    token = fake_pick(hash, mask);
    hash = extend_hash(hash, token);
  }
  return answer;
}

/// `length` tokens. Prompts of one family are prefixes of each other.
inline std::vector<Token> prompt_of(int length, int family = 0) {
  return fake_answer(std::vector<Token>{family}, length);
}

inline LoopOptions fake_options(int pages = 64, int context = 256) {
  return {.terms = {.vocabulary = kFakeVocabulary, .context = context},
          .pool = {.pages = pages, .cached_pages = pages},
          .step = {.sequences = 8, .budget = {.tokens = 48, .scores = 8}}};
}

/// It also checks that each step keeps Runner's contract and the loop's limits.
class FakeModel : public Executor {
 public:
  explicit FakeModel(const LoopOptions& options)
      : limits_(options.step),
        slots_(size_t{kPageTokens} * options.pool.pages),
        copies_(size_t{kPageTokens} * options.pool.copies()) {}

  /// Called on the engine's thread after each step. It may change the picks, block or throw.
  std::function<void(std::span<const Segment>, std::span<Pick>)> on_step;

  std::span<const Pick> step(std::span<const Segment> segments) override {
    for (Token* slot : std::exchange(drafted_, {})) *slot = -1;
    return run(segments);
  }

  std::span<const Pick> run(std::span<const Segment> segments) {
    picks_.clear();
    size_t tokens = 0;
    for (const Segment& segment : segments) {
      tokens += segment.tokens.size();
      for (int position = segment.position; const Token token : segment.tokens) {
        slot(segment, position) = token;
        if (!copies_.empty() && ends_coded_page(position)) {
          std::copy_n(&slot(segment, position + 1 - kPageTokens), kPageTokens,
                      &slot(segment, position + 1 - kPageTokens, true));
        }
        ++position;
      }
    }
    for (const Segment& segment : segments) attend(segment);
    EXPECT_TRUE(std::ranges::is_sorted(segments, {}, &Segment::is_prompt));
    EXPECT_LE(segments.size(), limits_.sequences);
    EXPECT_LE(tokens, limits_.sequences + limits_.budget.tokens);
    EXPECT_LE(picks_.size(), limits_.sequences + limits_.budget.scores);
    if (on_step) on_step(segments, picks_);
    return picks_;
  }

  /// It is wrong a quarter of the time, and spoils the slots that it writes.
  std::span<const Pick> draft(std::span<const Segment> segments) override {
    run(segments);
    for (Pick& pick : picks_) {
      if (pick.token % 4 == 0) pick.token = 1;
    }
    for (const Segment& segment : segments) drafted_.push_back(&slot(segment, segment.position));
    return picks_;
  }

  void read_logits(int first, std::span<float> into) override {
    for (size_t i = 0; i < into.size(); ++i) {
      into[i] = picks_.at(first + i / kFakeVocabulary).logprob;
    }
  }

 private:
  /// With seats in the pool it has a lossy cache, whose codes are the tokens themselves.
  Token& slot(const Segment& segment, int position, bool coded = false) {
    const bool in_copy = !copies_.empty() && !coded;
    const int32_t page = (in_copy ? segment.copies : segment.pages)[position / kPageTokens];
    return (in_copy ? copies_ : slots_).at(page * kPageTokens + position % kPageTokens);
  }

  void attend(const Segment& segment) {
    const int end = segment.position + static_cast<int>(segment.tokens.size());
    const int first_drawn = end - static_cast<int>(segment.draws.size());
    EXPECT_GE(first_drawn, segment.position);
    EXPECT_EQ(segment.pages.size(), pages_for(end));
    uint64_t hash = 0;
    for (int position = 0; position < end; ++position) {
      const bool coded = reads_coded(segment.position, position / kPageTokens);
      hash = extend_hash(hash, slot(segment, position, coded));
      if (position < first_drawn) continue;
      const Draw& draw = segment.draws[position - first_drawn];
      picks_.push_back({.token = draw.forced >= 0 ? draw.forced : fake_pick(hash, draw.mask),
                        .logprob = fake_score(hash)});
    }
  }

  StepLimits limits_;
  std::vector<Token> slots_;
  std::vector<Token> copies_;
  std::vector<Token*> drafted_;
  std::vector<Pick> picks_;
};

struct FakeEngine {
  explicit FakeEngine(const LoopOptions& options = fake_options())
      : model(options), loop(model, options) {}

  Output generate(Request request) { return loop.submit(std::move(request)).wait(); }

  FakeModel model;
  Loop loop;
};

}  // namespace tare
