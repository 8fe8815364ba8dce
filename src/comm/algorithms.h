// Collectives as stages of plain data movement, after COCCL. A value is encoded at most twice,
// however many ranks there are.
#pragma once

#include <span>
#include <vector>

#include "comm/pipeline.h"

namespace tare::comm {

/// An operation whose arguments have been checked.
struct Call {
  Operation operation = Operation::kBarrier;
  Values in;
  Values out;
  /// The shares of `in` and of `out`, where that is divided. Empty: equal ones.
  std::span<const int64_t> in_counts;
  std::span<const int64_t> out_counts;
  int root = 0;  ///< Or the peer.
  float scale = 1;
  float* residual = nullptr;

  [[nodiscard]] bool is_uneven() const { return !in_counts.empty() || !out_counts.empty(); }
  [[nodiscard]] bool adds() const {
    return operation == Operation::kAllReduce || operation == Operation::kReduceScatter;
  }
  [[nodiscard]] bool is_pairwise() const {
    return operation == Operation::kSend || operation == Operation::kReceive;
  }
};

struct Plan {
  Recipe recipe = Recipe::kOneShot;
  Codec* codec = nullptr;
  int64_t most_carried = kUsuallyCarried;  ///< As Wire::carry takes it.
};

class Algorithms {
 public:
  /// `nodes` has an identifier of each rank's node.
  Algorithms(Wire& wire, dev::Device& device, int64_t slice_values,
             std::span<const uint64_t> nodes);

  /// Whether there are several nodes, all of the same number of ranks, which is more than one.
  [[nodiscard]] bool has_two_levels() const { return !nodes_.empty(); }

  /// Runs the operation that the wire has begun.
  Outcome run(const Call& call, const Plan& plan);

 private:
  /// Values and their error feedback.
  struct Share {
    Values values;
    float* residual = nullptr;
  };
  using Shares = std::vector<Share>;  ///< One for each rank, of which a stage may use only some.

  [[nodiscard]] Shares divide(const Values& values, std::span<const int64_t> counts,
                              float* residual) const;
  [[nodiscard]] std::vector<int> others(std::span<const int> ranks) const;

  void reduce(std::span<const int> ranks, std::span<const int> owners, const Shares& shares,
              Codec* codec, float scale, const Values& out);
  void gather(std::span<const int> ranks, std::span<const int> owners, const Share& own,
              Codec* codec, const Shares& out);
  void reduce_scatter(const Shares& shares, const Plan& plan, float scale, const Values& out);
  void all_gather(const Share& own, const Plan& plan, const Shares& out);
  void all_reduce(const Call& call, const Plan& plan);
  void all_to_all(const Call& call, Codec* codec);
  void broadcast(const Call& call, const Plan& plan);
  void native(const Call& call);

  Wire& wire_;
  dev::Device& device_;
  Pipeline pipeline_;
  int rank_;
  std::vector<int> world_;
  std::vector<std::vector<int>> nodes_;
  std::vector<int> neighbours_;  // The ranks of this node.
  std::vector<int> column_;      // The rank of each node that has this one's place in it.
  Workspace spare_;
};

}  // namespace tare::comm
