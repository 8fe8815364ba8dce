// The CPU's routing, and the rows that each task of a matmul takes.
#pragma once

#include <vector>

#include "kernels/cpu/kernels.h"

namespace tare::cpu {

/// Rows of a matmul that meet the same weights.
struct Share {
  int expert = 0;
  int first = 0;
  int count = 0;
  const int* pairs = nullptr;  ///< In a routed call, `first` is an index into these.

  [[nodiscard]] int out_row(int i) const { return pairs != nullptr ? pairs[first + i] : first + i; }
};

/// Cuts a call's rows into shares of at most `most_rows`. An idle expert has none.
class Shares {
 public:
  Shares(const MatmulCall& call, int most_rows);
  Shares(const Shares&) = delete;
  Shares& operator=(const Shares&) = delete;

  [[nodiscard]] int count() const { return static_cast<int>(shares_.size()); }
  [[nodiscard]] const Share& operator[](int index) const { return shares_[index]; }

 private:
  std::vector<int> pairs_;  // By expert.
  std::vector<Share> shares_;
};

void route(Workers& workers, const RouteCall& call);
void mix(Workers& workers, const MixCall& call);

}  // namespace tare::cpu
