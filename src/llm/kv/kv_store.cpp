#include "llm/kv/kv_store.h"

#include <cstring>

#include "core/error.h"

namespace tare {
namespace {

/// Codes end on any multiple of 32 bytes, and what follows them is read in whole vectors.
constexpr int kAlignment = 64;

}  // namespace

KvStore::KvStore(dev::Device& device, const Graph& graph, const KvOptions& options)
    : device_(device), states_(graph.nodes()) {
  int lookahead = 0;
  for (const Node& node : graph.nodes()) {
    const auto* attention = node.op.as<op::Attention>();
    if (attention == nullptr || attention->shares_cache) continue;
    lookahead = std::max(lookahead, attention->image_span);
    const Node& keys = graph.nodes()[node.inputs[1].node];
    const int size = keys.op.as<op::CacheWrite>()->head_size;
    layers_.push_back({.shape = {nullptr, keys.results[0].dtype, keys.width() / size, size, 0,
                                 attention->is_latent},
                       .window = attention->window,
                       .format = options.format});
  }
  for (const int layer : options.exact_layers) {
    if (layer < -layers() || layer >= layers()) {
      fail("kv_exact_layers names layer {}, but the model's are 0 to {}", layer, layers() - 1);
    }
    layers_[layer < 0 ? layer + layers() : layer].format = KvFormat::kExact;
  }
  for (int layer = 0; layer < layers(); ++layer) {
    if (is_coded(layer) && shape(layer).is_latent) {
      fail("this model caches latents, which are compressed already: its kv must be exact");
    }
    if (is_coded(layer) && shape(layer).dtype == DType::kF32 && device.is_gpu()) {
      fail("on a GPU, a lossy KV cache needs a BF16 or F16 model: load this one with dtype bf16");
    }
  }
  lay_out(options.context);
  layout_.lookahead = lookahead;
  if (options.format == KvFormat::kPq) {
    books_ = device.allocate(int64_t{sizeof(kv::Codebook)} * 2 * layers());
  }
}

int64_t KvStore::bytes_in_page(int layer) const {
  const Cache& shape = layers_[layer].shape;
  if (!is_coded(layer)) return 2 * kernels::page_bytes(device_, shape);
  const int head_bytes = CodedCache{layers_[layer].format}.head_bytes(shape);
  return round_up(int64_t{shape.heads} * head_bytes, kAlignment);
}

void KvStore::lay_out(int context) {
  std::vector<LayerBytes> sizes(layers());
  for (int layer = 0; layer < layers(); ++layer) {
    sizes[layer] = {bytes_in_page(layer), layers_[layer].window};
  }
  const PagePacking packing = pack_layers(sizes, context);
  layout_ = packing.layout;
  pages_.stride = packing.page_bytes;
  std::vector<int64_t> filled(layout_.tables());
  for (int index = 0; index < layers(); ++index) {
    Layer& layer = layers_[index];
    layer.table = packing.tables[index];
    int64_t& in_page = filled[layer.table];
    layer.offset = in_page;
    if (is_coded(index)) in_page += sizes[index].bytes;
    int64_t& end = is_coded(index) ? copies_.stride : in_page;
    for (int64_t& start : layer.starts) {
      start = end;
      end += kernels::page_bytes(device_, layer.shape);
    }
  }
}

void KvStore::reserve(int pages, int copies) {
  pages_.memory = device_.allocate(pages * pages_.stride);
  if (copies_.stride > 0) copies_.memory = device_.allocate(copies * copies_.stride);
}

Cache KvStore::cache(int layer, kv::Part part) const {
  const Pool& pool = is_coded(layer) ? copies_ : pages_;
  Cache cache = shape(layer);
  cache.data = pool.memory.as() + layers_[layer].starts[static_cast<int>(part)];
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
  device_.upload(&books_.as<kv::Codebook>()[2 * layer + static_cast<int>(part)],
                 std::as_bytes(std::span(&book, 1)));
}

void KvStore::read(int layer, kv::Part part, int page, std::span<std::byte> into) const {
  const Cache held = cache(layer, part);
  std::vector<std::byte> laid_out(kernels::page_bytes(device_, held));
  device_.download(laid_out, static_cast<std::byte*>(held.data) + page * held.page_stride);
  const size_t size = bytes_of(held.dtype);
  for (int i = 0; i < kPageTokens * held.heads; ++i) {
    const std::byte* head = &laid_out[i % held.heads * laid_out.size() / held.heads];
    for (int element = 0; element < held.head_size; ++element, into = into.subspan(size)) {
      const int index = kernels::index_in_head(device_, held, part, i / held.heads, element);
      std::memcpy(into.data(), head + index * size, size);
    }
  }
}

}  // namespace tare
