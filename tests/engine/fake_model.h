// A stand-in for a model, whose every result is a hash of what its KV pages hold.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <set>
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
class FakeModel : public Stepper {
 public:
  explicit FakeModel(const LoopOptions& options)
      : limits_(options.step),
        slots_(size_t{kPageTokens} * options.pool.pages),
        copies_(size_t{kPageTokens} * options.pool.copies()),
        states_(options.pool.states.slots()) {}

  /// Called on the engine's thread after each step. It may change the picks, block or throw.
  std::function<void(std::span<const Segment>, std::span<Pick>)> on_step;

  std::span<const Pick> step(std::span<const Segment> segments) override {
    for (Token* slot : std::exchange(drafted_, {})) *slot = -1;
    return run(segments);
  }

  std::span<const Pick> run(std::span<const Segment> segments) {
    picks_.clear();
    if (!states_.empty()) check_slots(segments);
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

  /// A recurrent state: the tokens themselves, of which the first `held` cannot be taken back.
  struct State {
    std::vector<Token> tokens;
    int held = 0;
  };

  /// Segments run side by side, so none may write a slot that another uses.
  static void check_slots(std::span<const Segment> segments) {
    std::set<int> used;
    for (const Segment& segment : segments) used.insert(segment.state.source);
    for (const Segment& segment : segments) {
      EXPECT_TRUE(used.insert(segment.state.slot).second);
      EXPECT_TRUE(segment.state.snapshot < 0 || used.insert(segment.state.snapshot).second);
    }
  }

  /// Returns all tokens up to the segment's end, as its state has them.
  std::vector<Token> recur(const Segment& segment) {
    const StateUse& use = segment.state;
    State state =
        segment.position > 0 ? states_.at(use.source < 0 ? use.slot : use.source) : State();
    EXPECT_EQ(state.held, segment.position - use.behind);
    EXPECT_LE(use.tentative, kMaxTentative);
    state.tokens.resize(segment.position, -1);
    state.tokens.insert(state.tokens.end(), segment.tokens.begin(), segment.tokens.end());
    state.held = static_cast<int>(state.tokens.size()) - use.tentative;
    if (use.snapshot >= 0) {
      EXPECT_GT(use.snapshot_at, segment.position);
      states_.at(use.snapshot) = {state.tokens, use.snapshot_at};
      states_[use.snapshot].tokens.resize(use.snapshot_at);
    }
    return (states_.at(use.slot) = state).tokens;
  }

  void attend(const Segment& segment) {
    const int end = segment.position + static_cast<int>(segment.tokens.size());
    const int first_drawn = end - static_cast<int>(segment.draws.size());
    EXPECT_GE(first_drawn, segment.position);
    EXPECT_EQ(segment.pages.size(), pages_for(end));
    const std::vector<Token> recalled = states_.empty() ? std::vector<Token>() : recur(segment);
    uint64_t hash = 0;
    for (int position = 0; position < end; ++position) {
      const bool coded = reads_coded(segment.position, position / kPageTokens);
      hash = extend_hash(hash, slot(segment, position, coded));
      if (!states_.empty()) {
        EXPECT_EQ(recalled.at(position), slot(segment, position, coded));
      }
      if (position < first_drawn) continue;
      const Draw& draw = segment.draws[position - first_drawn];
      picks_.push_back({.token = draw.forced >= 0 ? draw.forced : fake_pick(hash, draw.mask),
                        .logprob = fake_score(hash)});
    }
  }

  StepLimits limits_;
  std::vector<Token> slots_;
  std::vector<Token> copies_;
  std::vector<State> states_;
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
