#include "engine/page_pool.h"

#include <algorithm>
#include <cassert>
#include <utility>

namespace tare {

void PagePool::grow(PageList& list, int size) {
  assert(size - list.size() <= available());
  while (list.size() < size) {
    const int32_t page = take_unheld();
    pages_[page].holders = 1;
    ++used_;
    list.pages.push_back(page);
  }
}

void PagePool::adopt(PageList& list, Prefix prefix) {
  while (fills_next(list, prefix)) {
    const auto entry = cache_.find(next_key(list, prefix));
    if (entry == cache_.end()) return;
    share(list, entry->second);
  }
}

void PagePool::publish(PageList& list, Prefix prefix) {
  while (fills_next(list, prefix)) {
    const int32_t page = list.pages[list.shared];
    const auto [entry, is_new] = cache_.try_emplace(next_key(list, prefix), page);
    if (is_new) {
      pages_[page].entry = entry;
      pages_[page].serial = ++last_serial_;
      ++list.shared;
    } else {
      share(list, entry->second);
    }
  }
}

void PagePool::shrink(PageList& list, int size) {
  assert(size >= list.shared);
  // From the end, so that a page is always evicted before those that lead to it.
  for (; list.size() > size; list.pages.pop_back()) drop(list.pages.back());
}

void PagePool::release(PageList& list) {
  list.shared = 0;
  shrink(list, 0);
}

bool PagePool::fills_next(const PageList& list, Prefix prefix) const {
  return options_.cached_pages > 0 && std::ssize(prefix.tokens) / kPageTokens > list.shared;
}

PagePool::Key PagePool::next_key(const PageList& list, Prefix prefix) const {
  Key key;
  if (list.shared == 0) {
    key.salt = prefix.salt;
  } else {
    key.parent = pages_[list.pages[list.shared - 1]].serial;
  }
  std::copy_n(&prefix.tokens[size_t{kPageTokens} * list.shared], kPageTokens, key.tokens.begin());
  return key;
}

void PagePool::share(PageList& list, int32_t page) {
  if (pages_[page].holders++ == 0) {
    idle_.erase(pages_[page].idle_place);
    ++used_;
  }
  if (list.shared < list.size()) {
    drop(std::exchange(list.pages[list.shared], page));
  } else {
    list.pages.push_back(page);
  }
  ++list.shared;
}

int32_t PagePool::take_unheld() {
  if (!free_.empty()) {
    const int32_t page = free_.top();
    free_.pop();
    return page;
  }
  if (std::ssize(pages_) < total() && (idle_.empty() || cached() < options_.cached_pages)) {
    pages_.emplace_back();
    return static_cast<int32_t>(pages_.size()) - 1;
  }
  const int32_t page = idle_.front();
  idle_.pop_front();
  cache_.erase(pages_[page].entry);
  pages_[page].serial = 0;
  return page;
}

void PagePool::drop(int32_t page) {
  if (--pages_[page].holders > 0) return;
  --used_;
  if (pages_[page].serial != 0) {
    pages_[page].idle_place = idle_.insert(idle_.end(), page);
  } else {
    free_.push(page);
  }
}

}  // namespace tare
