#include "llm/kv/page_pool.h"

#include <algorithm>
#include <cassert>
#include <limits>
#include <utility>

namespace tare {
namespace {

/// Without full tables a block takes no page, so only this bounds how many are cached.
constexpr int64_t kSpareIdleBlocks = 1 << 18;

/// How many of the spare copies a list has.
int borrowed_by(const PageList& list) {
  return std::max(static_cast<int>(list.copies.size()) - list.open_from - 1, 0);
}

}  // namespace

int PagePool::missing(const PageList& list, int size) const {
  return width(kFull) * std::max(size - list.size(), 0) +
         width(kWindow) * std::max(window_end(list, size) - list.window_to, 0);
}

void PagePool::grow(PageList& list, int size) {
  assert(missing(list, size) <= available());
  while (list.size() < size) {
    if (free_blocks_.empty()) {
      free_blocks_.push_back(static_cast<int32_t>(blocks_.size()));
      blocks_.emplace_back();
      pages_.resize(pages_.size() + layout().tables());
    }
    append(list, free_blocks_.back());
    free_blocks_.pop_back();
    hold(list, list.size() - 1, kFull);
  }
  while (list.window_to < window_end(list, size)) hold(list, list.window_to++, kWindow);
}

int PagePool::open(PageList& list, int end) {
  while (list.window_to < pages_for(end) && width(kWindow) <= available()) {
    hold(list, list.window_to++, kWindow);
  }
  end = std::min(end, list.window_to * kPageTokens);
  if (options_.sequence_slots == 0) return end;
  while (std::ssize(list.copies) < pages_for(end)) {
    if (std::ssize(list.copies) > list.open_from) {
      if (lent_copies_ == options_.spare_copies) break;
      ++lent_copies_;
    }
    list.copies.push_back(take_copy());
    if (list.copies.size() == 1) blocks_[list.blocks[0]].copy = list.copies[0];
  }
  return std::min(end, static_cast<int>(list.copies.size()) * kPageTokens);
}

void PagePool::slide(PageList& list, int index, int landmark) {
  const int first = layout().window_start(index);
  // A chat's next turn may part from this prompt a few tokens before its end.
  const int from = std::max(list.window_from, layout().window_start(std::max(landmark - 1, 0)));
  for (int at = from; at < std::min(first, landmark); ++at) blocks_[list.blocks[at]].lasts = true;
  move_window(list, first);
}

void PagePool::widen(PageList& list) {
  while (list.window_from > list.shared && width(kWindow) <= available()) {
    hold(list, --list.window_from, kWindow);
  }
}

void PagePool::extend_match(CacheMatch& match, const PageList& list, Prefix prefix) const {
  while (match.blocks < cacheable_blocks(prefix)) {
    const auto entry = cache_.find(key_of(list, prefix, match.blocks, match.serial));
    if (entry == cache_.end()) return;
    match = {match.blocks + 1, blocks_[entry->second].serial};
  }
}

void PagePool::adopt(PageList& list, Prefix prefix, int whole_from) {
  if (!fills_next(list, prefix)) return close(list, list.shared);
  const auto first_needed = [&](int end) {
    return std::min(layout().window_start(end), whole_from);
  };
  const int start = list.shared;
  std::vector<int32_t> found;
  int usable = start;
  int reach = start;
  int after_gap = 0;  // The blocks from here up to `reach` have their window pages.
  for (auto entry = cache_.find(next_key(list, prefix)); entry != cache_.end();) {
    const Block& block = blocks_[found.emplace_back(entry->second)];
    ++reach;
    if (width(kWindow) > 0 && !block.parts[kWindow].exists()) after_gap = reach;
    const bool has_state = !states_.is_needed() || states_.has_snapshot(block.serial);
    if (has_state && after_gap <= first_needed(reach)) usable = reach;
    if (reach == cacheable_blocks(prefix)) break;
    entry = cache_.find(key_of(list, prefix, reach, block.serial));
  }
  // Where this prompt leaves the cached ones, so may the next.
  for (int at = std::max(start, layout().window_start(reach)); at < reach; ++at) {
    blocks_[found[at - start]].lasts = true;
  }
  list.state.fork = reach * kPageTokens;
  if (usable > start) {
    move_window(list, first_needed(usable));
    while (list.shared < usable) {
      share(list, found[list.shared - start], list.shared >= list.window_from);
    }
    list.window_to = std::max(list.window_to, usable);
    if (states_.is_needed()) {
      states_.restore(list.state, blocks_[list.blocks[usable - 1]].serial, usable * kPageTokens);
    }
  }
  close(list, list.shared);
}

void PagePool::publish(PageList& list, Prefix prefix) {
  while (fills_next(list, prefix)) {
    const int32_t own = list.blocks[list.shared];
    const auto [entry, is_new] = cache_.try_emplace(next_key(list, prefix), own);
    if (is_new) {
      blocks_[own].entry = entry;
      blocks_[own].serial = ++last_serial_;
      ++list.shared;
      continue;
    }
    const int32_t equal = entry->second;
    const bool has_window = blocks_[own].parts[kWindow].exists();
    if (has_window && !blocks_[equal].parts[kWindow].exists()) {
      // The cached block has lost its window pages, so these become its own: idle, until shared.
      const std::span<int32_t> held = entries(list.pages, list.shared, kWindow);
      std::ranges::copy(held, entries(pages_, equal, kWindow).begin());
      std::ranges::fill(held, -1);
      blocks_[own].parts[kWindow] = {};
      used_ -= width(kWindow);
      make_idle(equal, kWindow);
    }
    share(list, equal, has_window);
  }
  close(list, static_cast<int>(prefix.tokens.size() / kPageTokens));
  const int ended = list.state.taking_at / kPageTokens;
  const bool is_shared = ended > 0 && ended <= list.shared;
  states_.publish(list.state, is_shared ? blocks_[list.blocks[ended - 1]].serial : 0);
}

void PagePool::shrink(PageList& list, int size) {
  assert(size >= list.shared);
  if (list.size() > 0 && size == 0) --lists_;
  lent_copies_ -= borrowed_by(list);
  for (; std::ssize(list.copies) > size; list.copies.pop_back()) {
    if (list.copies.size() > 1) drop_copy(list.copies.back());
  }
  list.open_from = std::clamp(size, 1, list.open_from);
  lent_copies_ += borrowed_by(list);
  // From the end, so that a block is always evicted before those that lead to it.
  for (; list.size() > size; list.blocks.pop_back()) {
    const int index = list.size() - 1;
    blocks_[list.blocks[index]].lasts |= index >= list.window_from;
    drop(list, index, kWindow);
    drop(list, index, kFull);
  }
  list.pages.resize(list.blocks.size() * layout().tables());
  list.window_from = std::min(list.window_from, size);
  list.window_to = std::min(list.window_to, size);
}

void PagePool::release(PageList& list) {
  list.shared = 0;
  shrink(list, 0);
  states_.release(list.state);
  while (std::ssize(idle_) > 2 * int64_t{total()} + kSpareIdleBlocks) {
    evict(idle_.front().first, idle_.front().second);
  }
}

bool PagePool::fit_length(PageList& list, int length, int prompt) {
  const RopeScaling& rope = options_.rope;
  const int counted = rope.has_two_sets() ? std::min(length, rope.short_context + 1) : prompt;
  const int fitted = rope.short_context > 0 && counted > rope.short_context ? counted : 0;
  if (std::exchange(list.rope_length, fitted) == fitted || list.size() == 0) return true;
  release(list);
  return false;
}

int PagePool::room_after(int length) const {
  const RopeScaling& rope = options_.rope;
  return rope.has_two_sets() && length <= rope.short_context ? rope.short_context - length
                                                             : std::numeric_limits<int>::max();
}

int PagePool::cacheable_blocks(Prefix prefix) const {
  const auto tokens = static_cast<int>(prefix.tokens.size());
  return (caches_answers() ? tokens : std::min(tokens, prefix.prompt_tokens)) / kPageTokens;
}

bool PagePool::fills_next(const PageList& list, Prefix prefix) const {
  return options_.cached_pages > 0 && cacheable_blocks(prefix) > list.shared;
}

PagePool::Key PagePool::next_key(const PageList& list, Prefix prefix) const {
  const uint64_t parent = list.shared > 0 ? blocks_[list.blocks[list.shared - 1]].serial : 0;
  return key_of(list, prefix, list.shared, parent);
}

PagePool::Key PagePool::key_of(const PageList& list, Prefix prefix, int index, uint64_t parent) {
  Key key{.parent = parent,
          .salt = std::string(index == 0 ? prefix.salt : ""),
          .rope_length = list.rope_length};
  std::copy_n(&prefix.tokens[size_t{kPageTokens} * index], kPageTokens, key.tokens.begin());
  for (const PlacedImage& image :
       images_between(prefix.images, index * kPageTokens, (index + 1) * kPageTokens)) {
    key.images.push_back(image.serial);
  }
  return key;
}

std::span<int32_t> PagePool::entries(std::vector<int32_t>& all, int index, Part part) const {
  const size_t row = static_cast<size_t>(index) * layout().tables();
  return std::span(all).subspan(row + (part == kFull ? 0 : width(kFull)), width(part));
}

int PagePool::window_end(const PageList& list, int size) const {
  return std::min(size, list.window_from + layout().window_blocks());
}

void PagePool::append(PageList& list, int32_t block) {
  if (list.size() == 0) ++lists_;
  list.blocks.push_back(block);
  list.pages.resize(list.pages.size() + layout().tables(), -1);
}

void PagePool::share(PageList& list, int32_t block, bool with_window) {
  const int index = list.shared++;
  if (index < list.size()) {
    drop(list, index, kWindow);
    drop(list, index, kFull);
    list.blocks[index] = block;
  } else {
    append(list, block);
  }
  hold(list, index, kFull);
  if (with_window) hold(list, index, kWindow);
}

void PagePool::hold(PageList& list, int index, Part part) {
  if (part == kWindow && width(kWindow) == 0) return;
  const int32_t block = list.blocks[index];
  Holding& holding = blocks_[block].parts[part];
  const std::span<int32_t> pages = entries(pages_, block, part);
  if (!holding.exists()) std::ranges::generate(pages, [&] { return take_page(); });
  leave_idle(block, part);
  if (holding.holders++ == 0) used_ += width(part);
  std::ranges::copy(pages, entries(list.pages, index, part).begin());
}

void PagePool::drop(PageList& list, int index, Part part) {
  const std::span<int32_t> pages = entries(list.pages, index, part);
  if (part == kWindow && (pages.empty() || pages[0] < 0)) return;
  std::ranges::fill(pages, -1);
  const int32_t block = list.blocks[index];
  if (--blocks_[block].parts[part].holders > 0) return;
  used_ -= width(part);
  if (blocks_[block].serial != 0) {
    make_idle(block, part);
  } else {
    evict(block, part);
  }
}

void PagePool::move_window(PageList& list, int first) {
  for (int at = list.window_from; at < std::min(first, list.window_to); ++at)
    drop(list, at, kWindow);
  list.window_from = std::max(list.window_from, first);
  list.window_to = std::max(list.window_to, first);
}

int32_t PagePool::take_page() {
  while (free_.empty()) {
    const bool may_commit = cached_ == 0 || cached_ < options_.cached_pages;
    if (fresh_page_ < total() && may_commit) return fresh_page_++;
    const bool has_many_passed = 4 * std::ssize(passed_) * width(kWindow) > cached_;
    const auto [block, part] = (has_many_passed ? passed_ : idle_).front();
    evict(block, part);
  }
  const int32_t page = free_.top();
  free_.pop();
  return page;
}

void PagePool::make_idle(int32_t block, Part part) {
  IdleList& idle = part == kFull || blocks_[block].lasts ? idle_ : passed_;
  blocks_[block].parts[part] = {0, &idle, idle.emplace(idle.end(), block, part)};
  cached_ += width(part);
}

void PagePool::leave_idle(int32_t block, Part part) {
  Holding& holding = blocks_[block].parts[part];
  if (holding.idle_in == nullptr) return;
  std::exchange(holding.idle_in, nullptr)->erase(holding.idle_place);
  cached_ -= width(part);
}

void PagePool::evict(int32_t block, Part part) {
  leave_idle(block, part);
  for (const int32_t page : entries(pages_, block, part)) free_.push(page);
  if (part == kWindow) return;
  Block& evicted = blocks_[block];
  if (evicted.parts[kWindow].exists()) evict(block, kWindow);
  if (evicted.serial != 0) cache_.erase(evicted.entry);
  drop_copy(evicted.copy);
  evicted = {};
  free_blocks_.push_back(block);
}

void PagePool::close(PageList& list, int full) {
  if (options_.sequence_slots == 0 || full == 0) return;
  lent_copies_ -= borrowed_by(list);
  list.copies.resize(std::max<size_t>(list.copies.size(), full), -1);
  list.copies[0] = blocks_[list.blocks[0]].copy;  // The cache may have swapped that block.
  for (; list.open_from < full; ++list.open_from) drop_copy(list.copies[list.open_from]);
  lent_copies_ += borrowed_by(list);
}

int32_t PagePool::take_copy() {
  if (free_copies_.empty()) {
    if (fresh_copy_ < options_.copies()) return fresh_copy_++;
    // Slots and spares account for the copies of held blocks, so an idle first one has this.
    const auto idle = std::ranges::find_if(idle_, [&](const auto& each) {
      return each.second == kFull && blocks_[each.first].copy >= 0;
    });
    assert(idle != idle_.end());
    evict(idle->first, kFull);
  }
  const int32_t copy = free_copies_.top();
  free_copies_.pop();
  return copy;
}

void PagePool::drop_copy(int32_t& copy) {
  if (copy >= 0) free_copies_.push(std::exchange(copy, -1));
}

}  // namespace tare
