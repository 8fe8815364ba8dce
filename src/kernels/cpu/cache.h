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

template <class T>
void store_head(const GroupsCall& call, const Place& place, int head, const float* elements) {
  T* to = head_in_page<T>(call.cache, place.pages[place.position / kPageTokens], head);
  const int token = place.position % kPageTokens;
  if (call.target == GroupsCall::Target::kKeys) {
    for (int i = 0; i < call.group_size; ++i) {
      to[i * kPanelRows + slot_of<T>(token)] = narrow<T>(elements[i]);
    }
    return;
  }
  for (int first = 0; first < call.group_size; first += kPanelRows) {
    T* column = &to[(first + token) * kPanelRows];
    for (int i = 0; i < kPanelRows; ++i) {
      column[slot_of<T>(i)] = first + i < call.group_size ? narrow<T>(elements[first + i]) : T{};
    }
  }
}

}  // namespace tare::cpu
