#include "graph/kv_store.h"

#include <algorithm>
#include <cstring>

#include "core/error.h"

namespace tare {
namespace {

/// Codes end on any multiple of 32 bytes, and what follows them is read in whole vectors.
constexpr int kAlignment = 64;

std::byte* page_in(const Cache& cache, int page) {
  return static_cast<std::byte*>(cache.data) + page * cache.page_stride;
}

}  // namespace

KvStore::KvStore(Backend& backend, const std::vector<Node>& nodes, const KvOptions& options)
    : backend_(backend) {
  find_layers(nodes);
  for (Layer& layer : layers_) layer.format = options.format;
  for (const int layer : options.exact_layers) {
    if (layer < -layers() || layer >= layers()) {
      fail("kv_exact_layers names layer {}, but the model's are 0 to {}", layer, layers() - 1);
    }
    layers_[layer < 0 ? layer + layers() : layer].format = KvFormat::kExact;
  }
  for (Entry& entry : entries_) {
    entry.offset =
        (is_coded(entry.layer) ? copies_ : pages_).claim(backend.page_bytes(entry.shape));
  }
  for (int layer = 0; layer < layers(); ++layer) {
    if (!is_coded(layer)) continue;
    layers_[layer].offset = pages_.claim(round_up(code_bytes(layer), kAlignment));
  }
  if (options.format == KvFormat::kPq) {
    books_ = backend.allocate(int64_t{sizeof(kv::Codebook)} * 2 * layers());
  }
}

void KvStore::find_layers(const std::vector<Node>& nodes) {
  std::vector<int> cache_of;
  for (const Node& node : nodes) {
    cache_of.push_back(static_cast<int>(entries_.size()));
    if (is_cache(node)) {
      const int size = std::get<op::Groups>(node.op).size;
      entries_.push_back({{nullptr, node.dtype, node.width / size, size}, -1});
    } else if (std::holds_alternative<op::Attention>(node.op)) {
      const Layer layer{{cache_of[node.inputs[1].node], cache_of[node.inputs[2].node]}};
      if (layer_of(layer.caches[0]) >= 0) continue;
      for (const int index : layer.caches) entries_[index].layer = layers();
      layers_.push_back(layer);
    }
  }
}

void KvStore::reserve(int pages, int copies) {
  pages_.memory = backend_.allocate(pages * pages_.stride);
  if (copies_.stride > 0) copies_.memory = backend_.allocate(copies * copies_.stride);
}

Cache KvStore::cache(int index) const {
  const Entry& entry = entries_[index];
  const Pool& pool = is_coded(entry.layer) ? copies_ : pages_;
  Cache cache = entry.shape;
  cache.data = pool.memory.as() + entry.offset;
  cache.page_stride = pool.stride;
  return cache;
}

CodedCache KvStore::coded(int layer) const {
  if (!is_coded(layer)) return {};
  const KvFormat format = layers_[layer].format;
  return {format, pages_.memory.as() + layers_[layer].offset, pages_.stride,
          format == KvFormat::kPq ? books_.as<kv::Codebook>() + int64_t{2} * layer : nullptr};
}

void KvStore::set_codebook(int layer, kv::Part part, const kv::Centroids& centroids) {
  const kv::Codebook book = kv::make_codebook(centroids);
  backend_.upload(&books_.as<kv::Codebook>()[2 * layer + static_cast<int>(part)],
                  std::as_bytes(std::span(&book, 1)));
}

template <class Copy>
void KvStore::for_each_element(const Cache& cache, kv::Part part, const Copy& copy) const {
  const int64_t head_bytes = backend_.page_bytes(cache) / cache.heads;
  with_type(cache.dtype, [&]<class T>(T) {
    for (int token = 0; token < kPageTokens; ++token) {
      for (int element = 0; element < cache.head_size; ++element) {
        const size_t within = backend_.index_in_head(cache, part, token, element) * sizeof(T);
        for (int head = 0; head < cache.heads; ++head) {
          copy(head * head_bytes + within,
               ((token * cache.heads + head) * cache.head_size + element) * sizeof(T), sizeof(T));
        }
      }
    }
  });
}

void KvStore::read(int layer, kv::Part part, int page, std::span<std::byte> into) const {
  const Cache held = cache(layer, part);
  std::vector<std::byte> laid_out(backend_.page_bytes(held));
  backend_.download(laid_out, page_in(held, page));
  for_each_element(held, part, [&](size_t in_page, size_t plain, size_t bytes) {
    std::memcpy(&into[plain], &laid_out[in_page], bytes);
  });
}

void KvStore::write(int layer, kv::Part part, int page, std::span<const std::byte> from) {
  const Cache held = cache(layer, part);
  std::vector<std::byte> laid_out(backend_.page_bytes(held));
  for_each_element(held, part, [&](size_t in_page, size_t plain, size_t bytes) {
    std::memcpy(&laid_out[in_page], &from[plain], bytes);
  });
  backend_.upload(page_in(held, page), laid_out);
}

int64_t KvStore::code_bytes(int layer) const {
  const Cache& shape = entries_[index_of(layer, kv::Part::kKeys)].shape;
  return int64_t{shape.heads} * CodedCache{layers_[layer].format}.head_bytes(shape);
}

void KvStore::read_codes(int layer, int page, std::span<std::byte> into) const {
  backend_.download(into.first(code_bytes(layer)), coded(layer).data + page * page_bytes());
}

void KvStore::write_codes(int layer, int page, std::span<const std::byte> from) {
  backend_.upload(coded(layer).data + page * page_bytes(), from.first(code_bytes(layer)));
}

void KvStore::fill_page(int page, std::byte value) {
  backend_.upload(pages_.memory.as() + page * page_bytes(), std::vector(page_bytes(), value));
}

}  // namespace tare
