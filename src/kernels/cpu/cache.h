// KV pages on the CPU. They are dense panels, so attention shares the matmul's inner loop.
//
// In each page, a head's keys are one panel whose rows are tokens. Its values are a panel for each
// 32 elements, whose columns are tokens.
#pragma once

#include "formats/panel.h"
#include "kernels/calls.h"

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

/// Stores the elements from `first` on of a head of one row.
template <class T>
void store_elements(const GroupsCall& call, int row, int head, int first,
                    std::span<const float> elements) {
  const Place& place = call.places[row];
  T* to = head_in_page<T>(call.cache, place.pages[place.position / kPageTokens], head);
  const int token = place.position % kPageTokens;
  for (int i = first; const float element : elements) {
    const int index = call.target == GroupsCall::Target::kKeys
                          ? i * kPanelRows + slot_of<T>(token)
                          : (i - i % kPanelRows + token) * kPanelRows + slot_of<T>(i % kPanelRows);
    to[index] = narrow<T>(element);
    ++i;
  }
}

}  // namespace tare::cpu
