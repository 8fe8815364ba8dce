// The memory of a plan's KV caches. A page holds every layer's keys and values, so it is committed,
// shared and freed as one.
#pragma once

#include <vector>

#include "graph/node.h"
#include "kernels/backend.h"

namespace tare {

class KvStore {
 public:
  /// Cache i is that of the i-th of `nodes` that is one, so all plans of a graph may share a store.
  KvStore(Backend& backend, const std::vector<Node>& nodes);

  [[nodiscard]] int64_t page_bytes() const { return page_bytes_; }
  /// Call it once, before `cache`.
  void reserve(int pages) { pages_ = backend_.allocate(pages * page_bytes_); }

  [[nodiscard]] Cache cache(int index) const;
  void fill_page(int page, std::byte value);

 private:
  struct Entry {
    Cache shape;
    int64_t offset;  ///< Within a page.
  };

  Backend& backend_;
  std::vector<Entry> entries_;
  int64_t page_bytes_ = 0;
  Buffer pages_;
};

}  // namespace tare
