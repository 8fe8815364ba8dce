#include "llm/scheduler/scheduler.h"

#include <algorithm>
#include <unordered_map>

namespace tare {
namespace {

// These bound the time that a plan takes behind a long queue.
constexpr size_t kMostPrefills = 4096;
constexpr int kSpareTries = 64;

bool holds_pages(const Sequence& sequence) { return sequence.pages().size() > 0; }

}  // namespace

void Scheduler::add(Sequence& sequence) {
  queue_.push_back({&sequence, sequence.group(), sequence.priority()});
  is_sorted_ = false;
}

void Scheduler::remove_finished() {
  std::erase_if(queue_, [&](const Entry& entry) {
    if (!entry.sequence->finished()) return false;
    if (holds_pages(*entry.sequence)) --running_;
    entry.sequence->release_pages(pool_);
    is_sorted_ = false;
    return true;
  });
}

std::span<Chunk> Scheduler::plan(BackgroundLimits background) {
  if (!is_sorted_) sort_queue();
  chunks_.clear();
  first_blocked_ = nullptr;
  left_ = limits_.budget;
  survey();
  admitted_.clear();
  const int urgency = find_urgency(background.waits_for_masks);
  const int prefill_priority = prefills_.empty() ? urgency : prefills_.front().entry->priority;
  const bool prefills_urgently = !prefills_.empty() && prefill_priority == urgency;
  std::erase_if(prefills_,
                [&](const Prefill& each) { return each.entry->priority > prefill_priority; });

  // The background has no part in an urgent prefill. Otherwise its decoding comes first.
  const auto is_urgent = [&](const Entry* entry) { return entry->priority == urgency; };
  const auto urgent = static_cast<int>(std::ranges::count_if(decodes_, is_urgent));
  const int allowed = prefills_urgently || urgent == 0 ? 0 : background.tokens;
  const int decodes = std::min(static_cast<int>(decodes_.size()), urgent + allowed);
  const int withheld =
      prefills_urgently ? 0 : std::max(left_.tokens - (urgent + allowed - decodes), 0);
  left_.tokens -= withheld;
  if (!prefills_.empty() && left_.tokens > 0 && has_slot(*prefills_.front().entry)) {
    plan_prefills();
  }
  left_.tokens += withheld;
  // A prefill may have preempted one whose chunk was planned.
  std::erase_if(chunks_, [](const Chunk& chunk) { return !holds_pages(*chunk.sequence); });
  const auto prefills = std::ssize(chunks_);
  for (const Entry* entry : std::span(decodes_).first(decodes)) {
    if (std::ssize(chunks_) == limits_.sequences) break;
    if (holds_pages(*entry->sequence)) add_chunk(*entry->sequence, {.tokens = 1, .scores = 1});
  }
  std::rotate(chunks_.begin(), chunks_.begin() + prefills, chunks_.end());
  std::stable_partition(chunks_.begin(), chunks_.end(),
                        [](const Chunk& chunk) { return !chunk.sequence->in_prompt(); });
  background_chunks_ = static_cast<int>(std::ranges::count_if(
      chunks_, [&](const Chunk& chunk) { return chunk.sequence->priority() > urgency; }));
  return chunks_;
}

int Scheduler::find_urgency(bool waits_for_masks) {
  has_background_ = is_stalled_ = false;
  const auto can_run = [](const Entry& entry) { return entry.sequence->backlog() > 0; };
  const auto first = std::ranges::find_if(queue_, [&](const Entry& entry) {
    return can_run(entry) || (waits_for_masks && entry.sequence->awaits_mask());
  });
  if (first == queue_.end()) return 0;
  has_background_ = queue_.back().priority > first->priority;
  const auto running = std::find_if(first, queue_.end(), can_run);
  is_stalled_ = running != queue_.end() && running->priority > first->priority;
  return first->priority;
}

int Scheduler::spare_rows() const { return std::max(std::min(left_.tokens, left_.scores), 0); }

void Scheduler::preempt_idle() {
  for (auto entry = queue_.rbegin(); entry != queue_.rend(); ++entry) {
    Sequence& sequence = *entry->sequence;
    if (sequence.backlog() == 0 && holds_pages(sequence)) return preempt(sequence);
  }
}

void Scheduler::sort_queue() {
  std::unordered_map<uint64_t, int> members;
  for (Entry& entry : queue_) entry.rank = members[entry.group]++;
  if (!std::ranges::is_sorted(queue_, {}, &Entry::standing)) {
    std::ranges::stable_sort(queue_, {}, &Entry::standing);
  }
  is_sorted_ = true;
}

void Scheduler::survey() {
  decodes_.clear();
  prefills_.clear();
  int holders = 0;
  int active = 0;
  int growing = 0;
  int later_members = 0;  // Prefills that are not the first of their groups.
  for (const Entry& entry : queue_) {
    Sequence& sequence = *entry.sequence;
    const bool has_enough = later_members >= limits_.sequences || prefills_.size() >= kMostPrefills;
    if (has_enough && holders == running_) break;
    if (sequence.backlog() > 0 && !sequence.fit_length(pool_)) --running_;
    const bool is_running = holds_pages(sequence);
    holders += is_running ? 1 : 0;
    if (sequence.backlog() == 0 || (has_enough && !is_running)) continue;

    if (!is_running || sequence.backlog() > 1) {
      prefills_.push_back({&entry, growing, active == 0});
      later_members += entry.rank > 0 ? 1 : 0;
    } else if (std::ssize(decodes_) < limits_.sequences &&
               provide_pages(entry, 0, [&](const Entry& other) { return &other > &entry; })) {
      decodes_.push_back(&entry);
    }
    active += is_running ? 1 : 0;
    growing += is_running && sequence.may_grow() ? 1 : 0;
  }
}

void Scheduler::plan_prefills() {
  const int budget = limits_.budget.tokens;
  std::unordered_map<uint64_t, int64_t> costs;
  for (Prefill& prefill : prefills_) {
    Sequence& sequence = *prefill.entry->sequence;
    const int tokens = sequence.uncached_backlog(pool_);
    prefill.is_short = sequence.is_new() && tokens <= budget;
    // However few its tokens, it takes a slot.
    prefill.cost = costs[prefill.entry->group] += std::max(tokens, budget / limits_.sequences);
  }

  started_ = 0;
  const Entry* first = prefills_.front().entry;
  const bool first_runs = admit(prefills_.front());
  const int least = std::max(ceil_div(budget, 4), first->sequence->least_chunk());
  int reserved = first_runs ? std::min(least, first->sequence->backlog()) : 0;
  std::ranges::stable_sort(prefills_, {}, &Prefill::cost);
  for (int tries = limits_.sequences + kSpareTries; const Prefill& prefill : prefills_) {
    const bool is_first = prefill.entry == first;
    if (is_first) reserved = 0;
    const Budget share{left_.tokens - reserved, left_.scores};
    Sequence& sequence = *prefill.entry->sequence;
    const bool fits = share.tokens >= sequence.least_chunk();
    if (!(is_first ? first_runs : fits && tries-- > 0 && admit(prefill))) continue;
    // The cache may have brought it into an image that has to be finished in one step.
    if (!is_first && share.tokens < sequence.least_chunk()) continue;
    const int count = add_chunk(sequence, share);
    left_.tokens -= count;
    left_.scores -= std::max(sequence.draw_count(count) - 1, 0);
  }
}

bool Scheduler::has_slot(const Entry& entry) const {
  const auto ahead = std::ranges::upper_bound(decodes_, entry.standing(), {}, &Entry::standing);
  return ahead - decodes_.begin() + std::ssize(admitted_) < limits_.sequences;
}

bool Scheduler::admit(const Prefill& prefill) {
  const Entry& entry = *prefill.entry;
  Sequence& sequence = *entry.sequence;
  if (!has_slot(entry)) return false;
  const auto leads = [&](const Sequence* other) { return sequence.follows(*other); };
  if (pool_.shares_prefixes() && std::ranges::any_of(admitted_, leads)) return false;

  const bool is_newcomer = !holds_pages(sequence);
  const bool waits_in_line = is_newcomer && !prefill.is_short;
  if (waits_in_line && first_blocked_ != nullptr && first_blocked_ < &entry) return false;
  const bool is_front = prefill.is_front && admitted_.empty() && first_blocked_ == nullptr;
  const auto yields = [&](const Entry& other) {
    if (&other > &entry && (!is_newcomer || is_front || other.standing() > entry.standing()))
      return true;
    // A prefill that has been passed over loses little: its full pages stay cached.
    return prefill.is_short && other.standing() >= entry.standing() &&
           other.sequence->backlog() > 1 && !admitted_.empty() &&
           std::ranges::count(admitted_, other.sequence) == 0;
  };
  // A newcomer leaves a block for each of those before it, or it would soon lose its own to them.
  if (!provide_pages(entry, waits_in_line ? prefill.growing + started_ : 0, yields)) return false;
  started_ += is_newcomer && sequence.may_grow() ? 1 : 0;
  admitted_.push_back(&sequence);
  return true;
}

template <class Yields>
bool Scheduler::provide_pages(const Entry& entry, int spare, const Yields& yields) {
  Sequence& sequence = *entry.sequence;
  const bool is_newcomer = !holds_pages(sequence);
  if (sequence.backlog() > 1) sequence.adopt_cached(pool_);

  const int needed = sequence.missing_pages(pool_) + spare * pool_.layout().tables();
  const auto fits = [&] { return pool_.available() >= needed && pool_.has_slot(sequence.pages()); };
  for (auto at = queue_.rbegin(); at != queue_.rend() && !fits(); ++at) {
    const Entry& other = *at;
    if (&other != &entry && holds_pages(*other.sequence) && yields(other)) preempt(*other.sequence);
  }
  if (!fits()) {
    if (is_newcomer) sequence.release_pages(pool_);
    if (first_blocked_ == nullptr || &entry < first_blocked_) first_blocked_ = &entry;
    return false;
  }
  sequence.take_missing_pages(pool_);
  if (is_newcomer) ++running_;
  return true;
}

int Scheduler::add_chunk(Sequence& sequence, Budget budget) {
  const auto tokens = sequence.chunk(budget);
  const int count = sequence.open_pages(static_cast<int>(tokens.size()), pool_);
  chunks_.push_back({&sequence, tokens.first(count)});
  return count;
}

void Scheduler::preempt(Sequence& sequence) {
  sequence.release_pages(pool_);
  --running_;
  ++preemptions_;
}

}  // namespace tare
