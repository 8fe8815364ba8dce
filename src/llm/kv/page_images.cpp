#include "llm/kv/page_images.h"

#include "codecs/prefix/coded_head.h"
#include "codecs/prefix/stream.h"

namespace tare {
namespace {

constexpr kv::Part kParts[] = {kv::Part::kKeys, kv::Part::kValues};

}  // namespace

PageConverter::PageConverter(dev::Device& device, const KvStore& store)
    : device_(device), store_(store), states_(device, store.states()) {
  identity_.states = states_.shapes();
  for (int layer = 0; layer < store.layers(); ++layer) {
    const CodedCache coded = store.coded(layer);
    const std::byte* start = store.is_coded(layer) ? store.copy(0) : store.page(0);
    for (const kv::Part part : kParts) {
      const Cache cache = store.cache(layer, part);
      OffloadPlan& placement =
          placements_.emplace_back(OffloadPlan{static_cast<std::byte*>(cache.data) - start,
                                               kernels::page_bytes(device, cache) / cache.heads});
      for (int element = 0; element < cache.head_size; ++element) {
        for (int token = 0; token < kPageTokens; ++token) {
          placement.indices.push_back(kernels::index_in_head(device, cache, part, token, element));
        }
      }
      if (coded.books == nullptr) continue;
      kv::Centroids centroids{};
      const std::span<std::byte> bytes = std::as_writable_bytes(std::span(centroids));
      device.download(bytes, &coded.books[static_cast<int>(part)]);
      identity_.codebooks = prefix::chain(identity_.codebooks, archive::bytes_in(bytes));
    }
    const Cache shape = store.cache(layer, kv::Part::kKeys);
    identity_.layers.push_back({coded.format, shape.dtype, shape.heads, shape.head_size});
  }
}

void PageConverter::download(int block, const PageTable& table, PageImages& images) const {
  const size_t tables = store_.layout().tables();
  const int64_t size = store_.page_bytes();
  int64_t offset = (block - images.extent.first) * block_bytes();
  for (const int32_t page : table.pages.subspan(block * tables, tables)) {
    device_.download(std::span(images.pages).subspan(offset, size), store_.page(page));
    offset += size;
  }
  if (block == 0 && !images.copy.empty()) {
    device_.download(images.copy, store_.copy(table.first_copy));
  }
  if (images.extent.has_states && block + 1 == images.extent.end()) {
    device_.download(images.state, store_.states().slot(table.state_slot));
  }
}

void PageConverter::upload(const PageImages& images, const PageTable& table, int skipped) const {
  const prefix::Extent extent = images.extent;
  const int64_t tables = store_.layout().tables();
  const int64_t size = store_.page_bytes();
  for (int64_t at = std::max(skipped, extent.first) * tables; at < extent.end() * tables; ++at) {
    if (table.pages[at] < 0) continue;
    device_.upload(store_.page(table.pages[at]),
                   std::span(images.pages).subspan((at - extent.first * tables) * size, size));
  }
  if (!images.copy.empty() && skipped == 0) {
    device_.upload(store_.copy(table.first_copy), images.copy);
  }
  if (extent.has_states) device_.upload(store_.states().slot(table.state_slot), images.state);
}

template <class Exact, class Coded>
void PageConverter::for_each_head(const PageImages& images, const Exact& exact,
                                  const Coded& coded) const {
  // The callers know whether they may write.
  auto* pages = const_cast<std::byte*>(images.pages.data());
  auto* copy = const_cast<std::byte*>(images.copy.data());
  for (int layer = 0; layer < store_.layers(); ++layer) {
    CodedCache codes = store_.coded(layer);
    std::byte* own = pages + start_of(layer);
    if (store_.is_coded(layer)) codes.data = own + (codes.data - store_.page(0));
    codes.page_stride = block_bytes();
    for (const kv::Part part : kParts) {
      const Cache cache = store_.cache(layer, part);
      const OffloadPlan& placement = placements_[2 * layer + static_cast<int>(part)];
      const prefix::Block block{identity_.layers[layer], part, images.extent};
      for (int index = 0; index < images.extent.pages * cache.heads; ++index) {
        const int page = index / cache.heads;
        const int head = index % cache.heads;
        if (block.format() != KvFormat::kExact) {
          coded(codes.head(cache, part, page, head), cache.head_size);
          continue;
        }
        std::byte* start = (store_.is_coded(layer) ? copy : own + page * block_bytes()) +
                           placement.offset + head * placement.head_bytes;
        if (bytes_of(cache.dtype) == 2) {
          exact(reinterpret_cast<uint16_t*>(start), placement.indices);
        } else {
          exact(reinterpret_cast<uint32_t*>(start), placement.indices);
        }
      }
    }
  }
}

prefix::Run PageConverter::to_plain(const PageImages& images) const {
  prefix::Run run(identity_, images.extent);
  archive::FieldWriter out{run.bytes.data()};
  for_each_head(
      images,
      [&](const auto* head, std::span<const uint16_t> indices) {
        archive::FieldWriter own = out;  // Which no store can alias.
        for (const uint16_t index : indices) own.put(head[index]);
        out = own;
      },
      [&](const kv::Head& head, int head_size) { prefix::put_coded_head(head, head_size, out); });
  if (run.extent.has_states) {
    states_.to_plain(images.state, run.extent.end() * kPageTokens,
                     std::span(run.bytes).last(identity_.state_bytes()));
  }
  return run;
}

PageImages PageConverter::from_plain(const prefix::Run& run) const {
  PageImages images = blank(run.extent);
  archive::FieldReader in(run.bytes);
  for_each_head(
      images,
      [&]<class T>(T* head, std::span<const uint16_t> indices) {
        const uint8_t* next = in.take(indices.size() * sizeof(T)).data();
        for (const uint16_t index : indices) {
          std::memcpy(&head[index], next, sizeof(T));
          next += sizeof(T);
        }
      },
      [&](const kv::Head& head, int head_size) { prefix::take_coded_head(in, head_size, head); });
  if (run.extent.has_states) {
    states_.from_plain(in.take(identity_.state_bytes()), run.extent.end() * kPageTokens,
                       images.state);
  }
  return images;
}

PageImages PageConverter::blank(prefix::Extent extent) const {
  return {extent, std::vector<std::byte>(extent.pages * block_bytes()),
          std::vector<std::byte>(extent.first == 0 ? store_.copy_bytes() : 0),
          std::vector<std::byte>(extent.has_states ? store_.states().slot_bytes() : 0)};
}

}  // namespace tare
