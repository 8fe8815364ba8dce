// KV pages between a device's layout and the plain form in which they are stored and sent.
//
// The device only copies whole pages, which keeps its thread free. Any other rearranges them.
#pragma once

#include <span>
#include <vector>

#include "codecs/prefix/header.h"
#include "llm/kv/kv_store.h"
#include "llm/kv/state_images.h"

namespace tare {

static_assert(prefix::kTokensInPage == kPageTokens);

/// A run's pages in host memory, as [block][table], each laid out as the device has it.
struct PageImages {
  prefix::Extent extent;
  std::vector<std::byte> pages;
  std::vector<std::byte> copy;   ///< With a lossy cache, the exact copy of a first page.
  std::vector<std::byte> state;  ///< If the extent has states, their slot.
};

/// Where a sequence's pages are in the store.
struct PageTable {
  std::span<const int32_t> pages;  ///< [block][table]. Negative where it has none.
  int32_t first_copy = -1;
  int state_slot = -1;  ///< Of the state at the end of a run that has states.
};

class PageConverter {
 public:
  /// `store` has been reserved. Like the next two, this is for the thread that uses the device.
  PageConverter(dev::Device& device, const KvStore& store);

  /// Fills in the images of one block, and with the run's last any states.
  void download(int block, const PageTable& table, PageImages& images) const;
  /// It leaves the table's first `skipped` blocks as they are, and drops what that has no page for.
  void upload(const PageImages& images, const PageTable& table, int skipped) const;

  /// It lacks what the store does not know: the model's digest, and the frequencies.
  [[nodiscard]] const prefix::Identity& identity() const { return identity_; }
  [[nodiscard]] int64_t block_bytes() const {
    return store_.layout().tables() * store_.page_bytes();
  }
  [[nodiscard]] PageImages blank(prefix::Extent extent) const;
  [[nodiscard]] prefix::Run to_plain(const PageImages& images) const;
  [[nodiscard]] PageImages from_plain(const prefix::Run& run) const;

 private:
  /// An exact cache within a page or a copy.
  struct OffloadPlan {
    int64_t offset = 0;
    int64_t head_bytes = 0;
    std::vector<uint16_t> indices;  ///< Within a head, of each element of the plain form.
  };

  /// Where a layer's page begins among the images of a block.
  [[nodiscard]] int64_t start_of(int layer) const {
    return store_.table_of(layer) * store_.page_bytes();
  }
  /// Goes through the heads in the plain form's order. It calls exact(T*, indices) or
  /// coded(kv::Head, head_size).
  template <class Exact, class Coded>
  void for_each_head(const PageImages& images, const Exact& exact, const Coded& coded) const;

  dev::Device& device_;
  const KvStore& store_;
  StateConverter states_;
  prefix::Identity identity_;
  std::vector<OffloadPlan> placements_;  ///< For each layer's keys, and then its values.
};

}  // namespace tare
