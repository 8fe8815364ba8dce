// The GPU's routing, and the lists through which a matmul finds each expert's rows.
#pragma once

#include "kernels/cuda/kernels.h"

namespace tare::cuda {

/// A row of a matmul's input, and the row of its output that it makes.
struct RowPair {
  int x;
  int out;
};

/// An expert's pairs are cut into shares, each as many as a block takes. All of its shares have
/// this same description.
struct ExpertShares {
  int expert;
  int first_share;
  int first_pair;
  int pairs;  ///< Zero for a share that this routing has no use for.
};

struct Grouping {
  int most_shares = 0;  ///< No routing of so many rows has more.
  /// Both are null if there is one row: then each of its choices is a share.
  ExpertShares* shares = nullptr;
  RowPair* pairs = nullptr;  ///< By expert.
};

/// Sorts a routed call's pairs on the device, into memory that lasts for that call.
Grouping group_by_expert(Context& context, const MatmulCall& call, int share_rows);

void route(Gpu& gpu, const RouteCall& call);
void mix(Gpu& gpu, const MixCall& call);

}  // namespace tare::cuda
