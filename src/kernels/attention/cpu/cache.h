// KV pages on the CPU. They are dense panels, so attention shares the matmul's inner loop.
//
// In each page, a head's keys are one panel whose rows are tokens. Its values are a panel for each
// 32 elements, whose columns are tokens.
#pragma once

#include "kernels/rows/rows.h"
#include "layouts/panel.h"

namespace tare::cpu {

static_assert(kPageTokens == kPanelRows);

inline int padded_head_size(const Cache& cache) { return round_up(cache.head_size, kPanelRows); }

inline int64_t head_elements(const Cache& cache) {
  return int64_t{kPageTokens} * padded_head_size(cache);
}

template <class T>
T* head_in_page(const Cache& cache, int page, int head) {
  auto* start = static_cast<std::byte*>(cache.data) + page * cache.page_stride;
  return reinterpret_cast<T*>(start) + head * head_elements(cache);
}

template <class T>
int index_in_head(kv::Part part, int token, int element) {
  const int within = element & (kPanelRows - 1);
  return part == kv::Part::kKeys ? element * kPanelRows + slot_of<T>(token)
                                 : (element - within + token) * kPanelRows + slot_of<T>(within);
}

/// Stores the elements from `first` on of a head of one row.
template <class T>
void store_elements(const NormRopeCall& call, int row, int head, int first,
                    std::span<const float> elements) {
  const TokenPosition& place = call.places[row];
  T* to = head_in_page<T>(call.cache, place.pages[place.position / kPageTokens], head);
  const int token = place.position % kPageTokens;
  const auto store_as = [&](kv::Part part) {
    for (int i = first; const float element : elements) {
      to[index_in_head<T>(part, token, i++)] = narrow<T>(element);
    }
  };
  // Each loop has its own simple indices.
  if (call.target == NormRopeCall::Target::kKeys) return store_as(kv::Part::kKeys);
  store_as(kv::Part::kValues);
}

}  // namespace tare::cpu
