#include "graph/kv_store.h"

namespace tare {

KvStore::KvStore(Backend& backend, const std::vector<Node>& nodes) : backend_(backend) {
  for (const Node& node : nodes) {
    if (!is_cache(node)) continue;
    const int size = std::get<op::Groups>(node.op).size;
    entries_.push_back({{nullptr, node.dtype, node.width / size, size}, page_bytes_});
    page_bytes_ += backend.page_bytes(entries_.back().shape);
  }
}

Cache KvStore::cache(int index) const {
  Cache cache = entries_[index].shape;
  cache.data = pages_.as() + entries_[index].offset;
  cache.page_stride = page_bytes_;
  return cache;
}

void KvStore::fill_page(int page, std::byte value) {
  backend_.upload(pages_.as() + page * page_bytes_, std::vector(page_bytes_, value));
}

}  // namespace tare
