#include "llm/kv/state_pool.h"

#include <algorithm>
#include <cassert>
#include <utility>

namespace tare {
namespace {

int take_lowest(std::set<int>& slots) {
  assert(!slots.empty());
  return slots.extract(slots.begin()).value();
}

bool passes(int position, int end, int tokens) { return position < tokens && tokens <= end; }

}  // namespace

StatePool::StatePool(StateOptions options) : options_(options), snapshots_(options.snapshots) {
  for (int slot = 0; slot < options.slots(); ++slot) {
    (slot < options.sequence_slots ? free_slots_ : free_snapshots_).insert(slot);
  }
}

void StatePool::restore(StateHold& hold, uint64_t page, int tokens) {
  let_go_of_source(hold);
  hold.source = by_page_.at(page);
  hold.restores = true;
  hold.settled = tokens;
  ++snapshot(hold.source).readers;
  snapshot(hold.source).lasts = true;
  touch(hold.source);
}

int StatePool::chunk_end(const StateHold& hold, int position, int end, int landmark) const {
  const bool passes_both = passes(position, end, hold.fork) && passes(position, end, landmark);
  const bool has_two = passes_both && hold.fork != landmark && options_.snapshots > 0;
  return has_two ? std::min(hold.fork, landmark) : end;
}

StateUse StatePool::use(StateHold& hold, int position, int end, int sure) {
  if (!is_needed()) return {};
  if (hold.slot < 0) hold.slot = take_lowest(free_slots_);
  return {.slot = hold.slot,
          .source = std::exchange(hold.restores, false) ? hold.source : -1,
          .behind = position - std::exchange(hold.settled, sure),
          .tentative = end - sure};
}

void StatePool::add_snapshot(StateHold& hold, int position, int end, int landmark, StateUse& use) {
  int at = end / kPageTokens * kPageTokens;
  if (at <= position) return;
  for (const int wanted : {hold.fork, landmark}) {
    if (passes(position, end, wanted)) at = wanted;
  }
  const bool lasts = at == hold.fork || at == landmark;
  if (free_snapshots_.empty()) {
    // Its own passing one is about to be replaced in any case.
    const auto own = by_page_.find(hold.passing);
    const auto oldest =
        std::ranges::find_if(by_age_, [&](int slot) { return snapshot(slot).readers == 0; });
    if (oldest == by_age_.end()) return;
    drop(own != by_page_.end() && !snapshot(own->second).lasts ? own->second : *oldest);
  }
  use.snapshot = hold.taking = take_lowest(free_snapshots_);
  use.snapshot_at = hold.taking_at = at;
  hold.taking_lasts = lasts;
}

int StatePool::reserve_snapshot(StateHold& hold, int tokens) {
  StateUse use;
  add_snapshot(hold, tokens - 1, tokens, tokens, use);
  return use.snapshot;
}

void StatePool::publish(StateHold& hold, uint64_t page) {
  if (!hold.restores) let_go_of_source(hold);
  const int slot = std::exchange(hold.taking, -1);
  if (slot < 0) return;
  if (page == 0 || has_snapshot(page)) {
    free_snapshots_.insert(slot);
    if (page == 0) return;
  } else {
    by_page_[page] = slot;
    snapshot(slot) = {.page = page, .place = by_age_.insert(by_age_.end(), slot)};
  }
  touch(by_page_[page]);
  snapshot(by_page_[page]).lasts |= hold.taking_lasts;
  const auto earlier = by_page_.find(std::exchange(hold.passing, page));
  if (earlier != by_page_.end() && !snapshot(earlier->second).lasts) drop(earlier->second);
}

void StatePool::release(StateHold& hold) {
  let_go_of_source(hold);
  if (hold.slot >= 0) free_slots_.insert(hold.slot);
  if (hold.taking >= 0) free_snapshots_.insert(hold.taking);
  hold = {};
}

void StatePool::drop(int slot) {
  by_page_.erase(snapshot(slot).page);
  by_age_.erase(snapshot(slot).place);
  free_snapshots_.insert(slot);
}

void StatePool::let_go_of_source(StateHold& hold) {
  if (hold.source >= 0) --snapshot(std::exchange(hold.source, -1)).readers;
}

}  // namespace tare
