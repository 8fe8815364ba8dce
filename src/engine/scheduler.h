// Chooses the tokens of each step, and who gets pages when they run short.
#pragma once

#include <span>
#include <vector>

#include "engine/page_pool.h"
#include "engine/sequence.h"

namespace tare {

/// A sequence with one token to run is outside the budget, as is each one's first row of logits.
struct StepLimits {
  int sequences = 0;
  Budget budget;
};

struct Chunk {
  Sequence* sequence;
  std::span<const Token> tokens;
};

/// First come, first served: a sequence takes the pages of later ones when it must, and those are
/// computed again. The pool holds a full context, so the first can always finish. A sequence that
/// waits for its caller takes up no place in a step.
class Scheduler {
 public:
  Scheduler(PagePool& pool, StepLimits limits) : pool_(pool), limits_(limits) {}

  void add(Sequence& sequence) { sequences_.push_back(&sequence); }
  /// Releases its pages too.
  void remove(Sequence& sequence);

  /// The next step, with generated tokens before given ones. Each chunk has its pages.
  std::span<Chunk> plan();
  /// How many more tokens, each with a draw, that step has room for.
  [[nodiscard]] int spare_rows() const { return spare_rows_; }

  /// Whether the last plan left a sequence out for want of pages.
  [[nodiscard]] bool short_of_pages() const { return short_of_pages_; }
  /// Takes the pages of the latest sequence that waits for its caller.
  void preempt_idle();

  /// Sequences that hold pages.
  [[nodiscard]] int running() const { return running_; }
  [[nodiscard]] int64_t preemptions() const { return preemptions_; }

 private:
  /// Gives sequence number `index` the pages for its backlog. One that had none gets them only if
  /// `spare` more are left.
  bool provide_pages(size_t index, int spare);
  void preempt(Sequence& sequence);

  PagePool& pool_;
  StepLimits limits_;
  std::vector<Sequence*> sequences_;  ///< In order of arrival.
  std::vector<Chunk> chunks_;
  int spare_rows_ = 0;
  bool short_of_pages_ = false;
  int running_ = 0;
  int64_t preemptions_ = 0;
};

}  // namespace tare
