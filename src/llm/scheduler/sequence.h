// One request's tokens, and how far the model has come with them.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "llm/engine/task.h"
#include "llm/kv/page_pool.h"
#include "llm/runtime/runner.h"
#include "llm/scheduler/sampler.h"
#include "tare/engine.h"

namespace tare {

/// What is left of a step.
struct Budget {
  int tokens = 0;
  int scores = 0;  ///< Rows of logits.
};

/// A token is computed once its keys and values are stored. The last one is held back until the
/// token after it can be picked, since that takes its logits.
class Sequence {
 public:
  /// What a request cannot say by itself.
  struct Setting {
    std::span<float> logits;  ///< If there is room, for those of the tokens from `first_logit` on.
    int first_logit;
    int adapter;
    int embedding_width;  ///< If not zero, the prompt is a text that is pooled in one step.
  };

  /// The request has been through `admit`.
  Sequence(uint64_t id, Request request, int context, const Setting& setting = {{}, 0, -1, 0},
           const GenerationDefaults& model = {});

  [[nodiscard]] uint64_t id() const { return id_; }
  [[nodiscard]] uint64_t group() const { return group_; }
  [[nodiscard]] int priority() const { return priority_; }
  [[nodiscard]] bool pools() const { return embedding_width_ > 0; }

  void append(std::span<const Token> tokens);
  void close_prompt();
  void set_mask(std::vector<uint32_t> mask) { mask_ = std::move(mask); }
  void set_tap(std::unique_ptr<Tap> tap) { tap_ = std::move(tap); }
  void set_images(std::vector<PlacedImage> images) { images_ = std::move(images); }
  void finish(FinishReason reason);
  void finish(const Error& failure);
  [[nodiscard]] bool finished() const { return pending_.finish_reason != FinishReason::kNone; }

  /// What has not been delivered yet. Whoever delivers it empties its lists.
  Output& pending() { return pending_; }

  /// The tokens that could be computed now. Zero while it waits for a mask or for more prompt.
  [[nodiscard]] int backlog() const { return goal() > furthest_ ? goal() - computed_ : 0; }
  /// No chunk of them may be shorter.
  [[nodiscard]] int least_chunk() const;
  [[nodiscard]] bool awaits_mask() const { return masked_ && mask_.empty() && !open_; }
  /// The backlog, less what the cache is expected to give.
  int uncached_backlog(const PagePool& pool);
  /// Whether it could take from the cache the page that `other` computes next.
  [[nodiscard]] bool follows(const Sequence& other) const;
  [[nodiscard]] bool is_new() const { return furthest_ == 0; }
  [[nodiscard]] int computed() const { return computed_; }
  [[nodiscard]] bool in_prompt() const { return computed_ < pending_.usage.prompt_tokens; }
  [[nodiscard]] const PageList& pages() const { return pages_; }
  /// Whether it may ever need more pages than it has.
  [[nodiscard]] bool may_grow() const;

  /// Returns false if it has outgrown a short rope, and so has lost its pages.
  bool fit_length(PagePool& pool);
  /// Skips over tokens that the cache holds, though never all of the backlog.
  void adopt_cached(PagePool& pool);
  [[nodiscard]] int missing_pages(const PagePool& pool) const {
    return pool.missing(pages_, pages_for(goal()));
  }
  void take_missing_pages(PagePool& pool) { pool.grow(pages_, pages_for(goal())); }
  /// Readies the pages for the next `count` tokens, and returns for how many it could: one or more.
  int open_pages(int count, PagePool& pool);
  /// What a step does with its recurrent state for a chunk of `count`. Call it once for that step.
  StateUse state_for(int count, PagePool& pool);
  /// The same for a step of the draft model, on the token at `position`.
  StateUse state_for_draft(int position, PagePool& pool) {
    return pool.states().use(pages_.state, position, position + 1, computed_);
  }
  /// What they held has to be computed again.
  void release_pages(PagePool& pool);

  /// The prompt and the answer so far, without drafts.
  [[nodiscard]] std::span<const Token> tokens() const { return std::span(tokens_).first(size()); }
  /// Whether all that it has to compute is the token that it generated last.
  [[nodiscard]] bool is_decoding() const { return !in_prompt() && backlog() == 1; }
  /// How many drafts could follow that token. They last for one step, which keeps those that equal
  /// the model's own tokens.
  [[nodiscard]] int draft_room() const;
  /// Takes pages that nobody holds for up to `count` drafts. Returns for how many it has pages.
  int take_draft_pages(int count, PagePool& pool);
  /// Returns false, and adds nothing, if no token could follow this one.
  bool add_draft(Token token);
  /// The chunk that checks the drafts: the last token, and then they.
  [[nodiscard]] std::span<const Token> with_drafts() const {
    return std::span(tokens_).last(1 + drafts_);
  }
  /// How to pick the token after the one at `position`, which is the last or a draft.
  SamplingParams draw_after(int position);

  /// Readies the pages for the token that the running step will pick. Returns false if that token
  /// could be the last by length, has no room, or has to be known before the next can be drawn.
  bool prepare_ahead(PagePool& pool);
  /// The segment for that token, for which `token` stands. It points to `params`, which it fills
  /// in.
  Segment run_ahead(const Token& token, SamplingParams& params, PagePool& pool);

  /// The segment for `tokens` from `position` on, without outputs or state.
  [[nodiscard]] Segment segment(std::span<const Token> tokens, int position) const;
  /// The next tokens to compute: within the budget, and either all given or all generated.
  [[nodiscard]] std::span<const Token> chunk(Budget budget) const;
  /// The images that a chunk of `count` has tokens of.
  [[nodiscard]] PlacedImages images_in(int count) const {
    return images_between(images_, computed_, computed_ + count);
  }
  /// How many of the last tokens of a chunk of `count` are outputs.
  [[nodiscard]] int draw_count(int count) const;
  void add_draws(int count, std::vector<SamplingParams>& sampling);
  /// Where the logits of those outputs belong, or the text's embedding. Empty if nobody wants them.
  std::span<float> outputs_for(int count);
  /// Takes the result of a chunk of `count`, and adds to the counts in `totals`.
  void advance(int count, std::span<const SampledToken> sampled, PagePool& pool,
               EngineStats& totals);

 private:
  using Clock = std::chrono::steady_clock;

  [[nodiscard]] int size() const { return static_cast<int>(tokens_.size()) - drafts_; }
  /// How many tokens can be computed with what has been given.
  [[nodiscard]] int goal() const;
  /// Shortens a chunk of `count` that would end among the tokens of a span.
  [[nodiscard]] int before_cut_span(int count) const;
  /// The logits of the tokens before this one are wanted for scores.
  [[nodiscard]] int score_end() const;
  [[nodiscard]] Prefix prefix(int count) const;
  /// The tokens that may come from the cache.
  [[nodiscard]] Prefix adoptable() const;
  /// How much of the prompt an equal one could take from the cache. Zero while it is open.
  [[nodiscard]] int landmark() const;
  /// Removes the drafts, and returns how many of the last of `sampled` followed a wrong one.
  int settle_drafts(std::span<const SampledToken> sampled, EngineStats& totals);
  /// Forgets what was computed after the first `count` tokens, none of which had been published.
  void roll_back(int count, PagePool& pool);
  /// Makes what has been computed final: the prefix cache may share it.
  void commit(PagePool& pool, EngineStats& totals);
  /// Gives back the window pages that the next token does not need.
  void slide_window(PagePool& pool);
  void take_picks(std::span<const SampledToken> sampled, EngineStats& totals);
  void accept(const SampledToken& pick);
  void finish_if_only_reading();

  uint64_t id_;
  uint64_t group_;
  int priority_;
  int adapter_;
  int embedding_width_;
  Segment::Parts parts_;
  Sampler sampler_;
  std::vector<Token> tokens_;
  int drafts_ = 0;  ///< This many of the last tokens are draft tokens.
  std::vector<PlacedImage> images_;
  std::string salt_;
  int context_;
  int max_tokens_;
  int prompt_alternatives_;  ///< Negative if the prompt is not scored.
  int alternatives_;         ///< The same for the answer.
  bool masked_;
  bool open_;
  std::span<float> logits_;
  int first_logit_;
  std::vector<uint32_t> mask_;  ///< For the next token. Empty until it is given.

  PageList pages_;
  CacheMatch match_;
  std::unique_ptr<Tap> tap_;
  int computed_ = 0;
  int ahead_ = 0;     ///< The tokens in flight after those of the running step.
  int furthest_ = 0;  ///< The most that has ever been computed.
  int scored_;
  Clock::time_point started_ = Clock::now();
  Output pending_;
};

}  // namespace tare
