// What the ranks of a sharded graph do together.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "comm/codecs/kernels.h"
#include "graph/node.h"
#include "tare/collectives.h"

namespace tare {

/// Rank r has the columns from bounds[r] to bounds[r + 1].
using Bounds = std::vector<int>;

/// Makes the operations, which refer to it. They work on F32 rows, and lose nothing.
class Exchange {
 public:
  Exchange(int own_rank, int ranks) : rank(own_rank), size(ranks) {}

  /// Call it before an operation runs. The group must outlive that, and be on the rows' device.
  void connect(comm::Communicator& group);

  /// The sum of all ranks' rows, in the order of the ranks.
  op::Opaque sum();
  /// All ranks' columns, side by side.
  op::Opaque gather(Bounds bounds);
  /// This rank's columns.
  [[nodiscard]] op::Opaque share(const Bounds& bounds) const;

  const int rank;
  const int size;

 private:
  comm::Communicator* group_ = nullptr;
  std::shared_ptr<comm::Kernels> kernels_;
  comm::Workspace gathered_;
};

}  // namespace tare
