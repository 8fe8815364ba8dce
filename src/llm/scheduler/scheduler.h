// Chooses the tokens of each step, and who gets pages when they run short.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "llm/kv/page_pool.h"
#include "llm/scheduler/sequence.h"

namespace tare {

/// A sequence that is decoding is outside the budget, as is each one's first row of logits.
struct StepLimits {
  int sequences = 0;
  Budget budget;
};

struct Chunk {
  Sequence* sequence;
  std::span<const Token> tokens;
};

/// What a step leaves to the background: sequences that are less urgent than another that can run.
struct BackgroundLimits {
  int tokens = 0;
  bool waits_for_masks = false;  ///< Whether one that only lacks its mask counts as able to run.
};

/// The queue is in the order of priority. Within each, it has the first sequence of each group,
/// then the second of each, and so on: that number is a sequence's rank. One takes a step's slots
/// from those of higher rank, which pause, and the pages of later ones, which are computed again.
/// The pool holds a full context, so the first can always finish. A sequence that waits for its
/// caller takes no slot.
///
/// The first prefill in the queue is sure of a quarter of the budget. The rest goes to those whose
/// groups have the least to compute until they are done, as in fair queueing.
class Scheduler {
 public:
  Scheduler(PagePool& pool, StepLimits limits) : pool_(pool), limits_(limits) {}

  void add(Sequence& sequence);
  /// Forgets the sequences that have finished, and releases their pages.
  void remove_finished();

  /// The next step, with generated tokens before given ones. Each chunk has its pages.
  std::span<Chunk> plan(BackgroundLimits background = {});
  /// So many of its last chunks are background. They are only in steps in which the others decode.
  [[nodiscard]] int background_chunks() const { return background_chunks_; }
  /// Whether any background could have run.
  [[nodiscard]] bool has_background() const { return has_background_; }
  /// Whether the step is empty only because the most urgent sequences wait for their masks.
  [[nodiscard]] bool awaits_mask() const { return is_stalled_; }
  /// How many more tokens, each an output, that step has room for.
  [[nodiscard]] int spare_rows() const;

  /// Whether the last plan left a sequence out for want of pages.
  [[nodiscard]] bool short_of_pages() const { return first_blocked_ != nullptr; }
  /// Takes the pages of the latest sequence that waits for its caller.
  void preempt_idle();

  /// Sequences that hold pages.
  [[nodiscard]] int running() const { return running_; }
  [[nodiscard]] int64_t preemptions() const { return preemptions_; }

 private:
  struct Entry {
    Sequence* sequence;
    uint64_t group;
    int priority;
    int rank = 0;

    [[nodiscard]] std::pair<int, int> standing() const { return {priority, rank}; }
  };

  /// A sequence that has more to compute than the token that it generated last.
  struct Prefill {
    const Entry* entry;
    int growing;            ///< The running sequences before it that may need more pages.
    bool is_front;          ///< Whether none runs before it.
    bool is_short = false;  ///< Whether it is new, and one step could give it its first token.
    int64_t cost = 0;       ///< The tokens that its group has to compute, up to its last.
  };

  void sort_queue();
  /// Fills `decodes_`, whose sequences get their pages, and `prefills_`.
  void survey();
  /// The priority of the most urgent sequence that can run.
  int find_urgency(bool waits_for_masks);
  void plan_prefills();
  [[nodiscard]] bool has_slot(const Entry& entry) const;
  /// Whether the prefill runs in this step. If so, it has a slot and pages.
  bool admit(const Prefill& prefill);
  /// Gives a sequence the pages for its backlog, and leaves `spare` blocks. If it must, it preempts
  /// those that `yields`, from the end of the queue.
  template <class Yields>
  bool provide_pages(const Entry& entry, int spare, const Yields& yields);
  /// Returns the tokens of the chunk.
  int add_chunk(Sequence& sequence, Budget budget);
  void preempt(Sequence& sequence);

  PagePool& pool_;
  StepLimits limits_;
  std::vector<Entry> queue_;
  bool is_sorted_ = true;
  int running_ = 0;
  int64_t preemptions_ = 0;

  // Of the last plan.
  std::vector<const Entry*> decodes_;
  std::vector<Prefill> prefills_;
  std::vector<const Sequence*> admitted_;  ///< The prefills that run.
  int started_ = 0;                        ///< Those of them that had no pages, and may grow.
  const Entry* first_blocked_ = nullptr;   ///< The first that found no pages.
  int background_chunks_ = 0;
  bool has_background_ = false;
  bool is_stalled_ = false;
  Budget left_;
  std::vector<Chunk> chunks_;
};

}  // namespace tare
