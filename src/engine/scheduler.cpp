#include "engine/scheduler.h"

#include <algorithm>

namespace tare {
namespace {

bool holds_pages(const Sequence& sequence) { return sequence.pages().size() > 0; }

}  // namespace

void Scheduler::remove(Sequence& sequence) {
  if (holds_pages(sequence)) --running_;
  sequence.release_pages(pool_);
  std::erase(sequences_, &sequence);
}

std::span<Chunk> Scheduler::plan() {
  chunks_.clear();
  short_of_pages_ = false;
  Budget budget = limits_.budget;
  int places = limits_.sequences;
  // A newcomer leaves a page for each of those before it, or it would soon lose its own to them.
  int growing = 0;
  for (size_t index = 0; index < sequences_.size() && places > 0; ++index) {
    Sequence& sequence = *sequences_[index];
    if (sequence.backlog() == 0) continue;
    if (!sequence.fit_length(pool_)) --running_;
    --places;
    if (sequence.backlog() > 1 && budget.tokens == 0) continue;
    if (!provide_pages(index, growing)) {
      short_of_pages_ = true;
      break;
    }
    if (sequence.may_grow()) ++growing;

    const bool is_free = sequence.backlog() == 1;
    const auto tokens = sequence.chunk(is_free ? Budget{.tokens = 1, .scores = 1} : budget);
    const int count = sequence.open_pages(static_cast<int>(tokens.size()), pool_);
    chunks_.push_back({&sequence, tokens.first(count)});
    if (is_free) continue;
    budget.tokens -= count;
    budget.scores -= std::max(sequence.draw_count(count) - 1, 0);
  }
  spare_rows_ = std::max(std::min(budget.tokens, budget.scores), 0);
  std::ranges::partition(chunks_, [](const Chunk& chunk) { return !chunk.sequence->in_prompt(); });
  return chunks_;
}

void Scheduler::preempt_idle() {
  const auto found = std::find_if(sequences_.rbegin(), sequences_.rend(), [](const Sequence* each) {
    return each->backlog() == 0 && holds_pages(*each);
  });
  if (found != sequences_.rend()) preempt(**found);
}

bool Scheduler::provide_pages(size_t index, int spare) {
  Sequence& sequence = *sequences_[index];
  const bool is_newcomer = !holds_pages(sequence);
  if (sequence.backlog() > 1) sequence.adopt_cached(pool_);

  const int needed = sequence.missing_pages() + (is_newcomer ? spare : 0);
  const auto fits = [&] { return pool_.available() >= needed && pool_.has_seat(sequence.pages()); };
  for (size_t later = sequences_.size() - 1; !fits() && later > index; --later) {
    if (holds_pages(*sequences_[later])) preempt(*sequences_[later]);
  }
  if (!fits()) {
    if (is_newcomer) sequence.release_pages(pool_);
    return false;
  }
  sequence.take_missing_pages(pool_);
  if (is_newcomer) ++running_;
  return true;
}

void Scheduler::preempt(Sequence& sequence) {
  sequence.release_pages(pool_);
  --running_;
  ++preemptions_;
}

}  // namespace tare
