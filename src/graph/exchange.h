// What the ranks of a sharded graph do together.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "comm/codecs/kernels.h"
#include "graph/plan.h"
#include "tare/round_trip.h"

namespace tare {

/// Rank r has the columns from bounds[r] to bounds[r + 1].
using Bounds = std::vector<int>;

/// Makes the operations, which refer to it. They work on F32 rows, and lose nothing.
class Exchange {
 public:
  /// The function of `sum_of_experts`. Both of its ways give the same bits.
  struct ExpertSum {
    /// Computes `count` rows of x, from row `first` on.
    using Make = std::function<void(int first, int count)>;

    /// With one all-reduce, which suits a few rows.
    void operator()(Backend& backend, const Rows& x, const Rows& out) const;
    /// Has x computed in chunks, each while those before it travel, and leaves the sums there too.
    void overlapped(Backend& backend, const Rows& x, const Rows& out, const Make& make) const;

    Exchange* exchange;
  };

  Exchange(int own_rank, int ranks) : rank(own_rank), size(ranks) {}

  /// Call it before an operation runs. The group must outlive that, and be on the rows' device.
  void connect(comm::Communicator& group);

  /// The sum of all ranks' rows, in the order of the ranks.
  op::Opaque sum();
  /// The same, of a Mix that nothing else reads.
  op::Opaque sum_of_experts() { return {"all-reduce", ExpertSum{this}}; }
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
  std::optional<comm::TripScheduler> trips_;
};

/// Launches that do nothing but the experts' work, and then their sum over the ranks. They can run
/// on some rows at a time, since a token has the same place in all values that share a slot.
struct ExpertLaunches {
  const Exchange::ExpertSum* sum;
  size_t last;  ///< The launch of the sum.
};

/// Those that begin with launch `first`, if there are any.
std::optional<ExpertLaunches> expert_launches_from(const Plan& plan, size_t first);

}  // namespace tare
