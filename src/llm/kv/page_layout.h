// How a model's layers are divided among KV pages.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/attention/attention.h"

namespace tare {

/// How many pages of one table so many tokens lie in.
constexpr int pages_for(int tokens) { return tokens / kPageTokens + (tokens % kPageTokens != 0); }

/// A block is kPageTokens tokens of a sequence. It has a page in each block table, and each table
/// serves some of the layers. All pages are of one size, and come from one pool. Usually there is
/// one table; sliding-window layers get tables of their own, which give up their pages sooner.
struct PageLayout {
  int full_tables = 1;  ///< These come first.
  int window_tables = 0;
  int window = 0;     ///< The longest among the layers of the window tables.
  int lookahead = 0;  ///< The most tokens that may have to be computed in one step: an image's.

  [[nodiscard]] int tables() const { return full_tables + window_tables; }
  /// The first block that the window tables need for the tokens of block `index` and later ones.
  [[nodiscard]] int window_start(int index) const {
    return first_visible(index * kPageTokens, window) / kPageTokens;
  }
  /// How many blocks they need at once.
  [[nodiscard]] int window_blocks() const {
    return pages_for(window - 1) + 1 + pages_for(lookahead);
  }
  /// The pages that a sequence of so many tokens holds between steps.
  [[nodiscard]] int64_t pages_held(int tokens) const {
    const int64_t blocks = pages_for(tokens);
    return full_tables * blocks + window_tables * std::min<int64_t>(blocks, window_blocks());
  }

  bool operator==(const PageLayout&) const = default;
};

/// What one layer keeps of a block.
struct LayerBytes {
  int64_t bytes = 0;
  int window = 0;
};

struct PagePacking {
  PageLayout layout;
  int64_t page_bytes = 0;
  std::vector<int> tables;  ///< For each layer.
};

/// Chooses the size of a page that leaves the least unused. Windows get tables of their own only
/// if that saves a sequence of `context` tokens more than its padding costs a short one.
PagePacking pack_layers(std::span<const LayerBytes> layers, int context);

}  // namespace tare
