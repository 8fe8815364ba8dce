// Who holds which recurrent state, and the snapshots of states that the prefix cache needs.
//
// Cached KV pages are of use only up to a point at which the state is known too. Snapshots are
// taken at the ends of pages: the last whole one of a prompt, one at which a prompt leaves what is
// cached, and the latest that a sequence has filled.
#pragma once

#include <cstdint>
#include <list>
#include <set>
#include <unordered_map>
#include <vector>

#include "llm/kv/state_store.h"

namespace tare {

struct StateOptions {
  int sequence_slots = 0;  ///< States of running sequences. Zero if the model has none.
  int snapshots = 0;

  [[nodiscard]] int slots() const { return sequence_slots + snapshots; }
};

/// What one sequence holds. Its numbers of tokens count from that sequence's start.
struct StateHold {
  int slot = -1;
  int settled = 0;        ///< The tokens that its state holds for good.
  int source = -1;        ///< The snapshot that it goes on from, until a step has read that.
  bool restores = false;  ///< Whether `slot` is yet to be filled from `source`.
  int fork = 0;           ///< Where its prompt leaves the cached pages.
  int taking = -1;        ///< The snapshot that this step writes, of `taking_at` tokens.
  int taking_at = 0;
  bool taking_lasts = false;
  uint64_t passing = 0;  ///< The page of a snapshot that its next one replaces.

  /// The slot that has its `settled` tokens, between steps.
  [[nodiscard]] int current() const { return restores ? source : slot; }
};

/// A snapshot is known by the serial of the cached page that it ends. Serials are never used twice,
/// so one whose page has been evicted is merely never found again.
class StatePool {
 public:
  /// Slots are the first slots, and snapshots the others. Low numbers are used first.
  explicit StatePool(StateOptions options);

  [[nodiscard]] bool is_needed() const { return options_.sequence_slots > 0; }
  [[nodiscard]] bool has_snapshot(uint64_t page) const { return by_page_.contains(page); }
  /// Has the sequence go on from that snapshot, which holds so many tokens.
  void restore(StateHold& hold, uint64_t page, int tokens);

  /// Where a chunk must end, so that it passes only one of the snapshots that are to last.
  /// `landmark` is the end of the prompt's last whole page.
  [[nodiscard]] int chunk_end(const StateHold& hold, int position, int end, int landmark) const;
  /// For a segment from `position` to `end`, after which the first `sure` tokens are never taken
  /// back. It takes a slot if the sequence has none, so one must be free.
  StateUse use(StateHold& hold, int position, int end, int sure);
  /// Adds a snapshot to that segment, if it ends a page and there is room.
  void add_snapshot(StateHold& hold, int position, int end, int landmark, StateUse& use);
  /// A slot for a lasting snapshot of so many tokens, which the caller fills. Negative if there is
  /// no room.
  int reserve_snapshot(StateHold& hold, int tokens);
  /// After that step or filling. `page` ends its snapshot, or is zero if drafts before that were
  /// rejected.
  void publish(StateHold& hold, uint64_t page);
  void release(StateHold& hold);

 private:
  struct Snapshot {
    uint64_t page = 0;
    int readers = 0;
    bool lasts = false;  ///< If not, its sequence's next one replaces it.
    std::list<int>::iterator place = {};
  };

  Snapshot& snapshot(int slot) { return snapshots_[slot - options_.sequence_slots]; }
  /// Makes it the most recently used.
  void touch(int slot) { by_age_.splice(by_age_.end(), by_age_, snapshot(slot).place); }
  void drop(int slot);
  void let_go_of_source(StateHold& hold);

  StateOptions options_;
  std::set<int> free_slots_;
  std::set<int> free_snapshots_;
  std::vector<Snapshot> snapshots_;
  std::unordered_map<uint64_t, int> by_page_;
  std::list<int> by_age_;  ///< The slots of those in `by_page_`, least recently used first.
};

}  // namespace tare
