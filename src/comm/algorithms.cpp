#include "comm/algorithms.h"

#include <algorithm>
#include <numeric>

namespace tare::comm {

Algorithms::Algorithms(Wire& wire, dev::Device& device, int64_t slice_values,
                       std::span<const uint64_t> nodes)
    : wire_(wire),
      device_(device),
      pipeline_(wire, device, slice_values),
      rank_(wire.rank()),
      world_(nodes.size()) {
  std::iota(world_.begin(), world_.end(), 0);
  const auto ranks_beside = [&](int rank) {
    std::vector<int> ranks = world_;
    std::erase_if(ranks, [&](int other) { return nodes[other] != nodes[rank]; });
    return ranks;
  };
  for (const int rank : world_) {
    if (std::ranges::find(nodes, nodes[rank]) == nodes.begin() + rank) {
      nodes_.push_back(ranks_beside(rank));
    }
  }
  neighbours_ = ranks_beside(rank_);
  const auto is_alike = [&](const auto& node) { return node.size() == neighbours_.size(); };
  if (nodes_.size() == 1 || neighbours_.size() == 1 || !std::ranges::all_of(nodes_, is_alike)) {
    nodes_.clear();
  }
  const auto place = std::ranges::find(neighbours_, rank_) - neighbours_.begin();
  for (const std::vector<int>& node : nodes_) column_.push_back(node[place]);
}

Outcome Algorithms::run(const Call& call, const Plan& plan) {
  pipeline_.overflows = 0;
  wire_.carry(plan.most_carried);
  if (plan.recipe == Recipe::kOneShot && plan.codec == nullptr &&
      call.in.bytes() <= kBareSliceBytes) {
    wire_.expect_one_round();
  }
  if (plan.recipe == Recipe::kNative) {
    native(call);
  } else if (call.operation == Operation::kAllReduce) {
    all_reduce(call, plan);
  } else if (call.operation == Operation::kReduceScatter) {
    reduce_scatter(divide(call.in, call.in_counts, call.residual), plan, call.scale, call.out);
  } else if (call.operation == Operation::kAllGather) {
    all_gather({call.in, call.residual}, plan, divide(call.out, call.out_counts, nullptr));
  } else if (call.operation == Operation::kAllToAll) {
    all_to_all(call, plan.codec);
  } else if (call.operation == Operation::kBroadcast) {
    broadcast(call, plan);
  } else if (call.operation == Operation::kSend) {
    pipeline_.run({.codec = plan.codec, .outflows = {{call.in, call.residual, {call.root}}}});
  } else if (call.operation == Operation::kReceive) {
    pipeline_.run({.codec = plan.codec, .inflows = {{call.root, call.out}}});
  } else {
    wire_.open();
  }
  device_.synchronize();  // The next call may use the same workspaces from another stream.
  return {std::string(plan.codec == nullptr ? "none" : plan.codec->name()), plan.recipe,
          wire_.bytes_sent, pipeline_.overflows};
}

Algorithms::Shares Algorithms::divide(const Values& values, std::span<const int64_t> counts,
                                      float* residual) const {
  Shares shares;
  shares.reserve(world_.size());
  int64_t first = 0;
  for (const int rank : world_) {
    const int64_t count = counts.empty() ? values.count / std::ssize(world_) : counts[rank];
    shares.push_back(
        {values.slice(first, count), residual == nullptr ? nullptr : residual + first});
    first += count;
  }
  return shares;
}

/// From the next rank on, so that they do not all send to the same one first.
std::vector<int> Algorithms::others(std::span<const int> ranks) const {
  const auto own = std::ranges::find(ranks, rank_);
  std::vector<int> peers(own + 1, ranks.end());
  peers.insert(peers.end(), ranks.begin(), own);
  return peers;
}

/// ranks[i] gets the sum over `ranks` of the share of owners[i].
void Algorithms::reduce(std::span<const int> ranks, std::span<const int> owners,
                        const Shares& shares, Codec* codec, float scale, const Values& out) {
  const size_t place = std::ranges::find(ranks, rank_) - ranks.begin();
  Stage stage{.codec = codec, .own = shares[owners[place]].values, .sum = out, .scale = scale};
  for (size_t i = 0; i < ranks.size(); ++i) {
    stage.inflows.push_back({ranks[i], *stage.own});
    const size_t next = (place + i) % ranks.size();
    const Share& share = shares[owners[next]];
    if (next != place) stage.outflows.push_back({share.values, share.residual, {ranks[next]}});
  }
  pipeline_.run(stage);
}

/// On all of `ranks`, the share of owners[i] becomes the `own` of ranks[i].
void Algorithms::gather(std::span<const int> ranks, std::span<const int> owners, const Share& own,
                        Codec* codec, const Shares& out) {
  Stage stage{.codec = codec, .outflows = {{own.values, own.residual, others(ranks)}}};
  for (size_t i = 0; i < ranks.size(); ++i) {
    stage.inflows.push_back({ranks[i], out[owners[i]].values});
  }
  pipeline_.run(stage);
}

void Algorithms::reduce_scatter(const Shares& shares, const Plan& plan, float scale,
                                const Values& out) {
  if (plan.recipe != Recipe::kTwoLevel) {
    return reduce(world_, world_, shares, plan.codec, scale, out);
  }
  // Within the node, exactly, and into F32: the node's sums for the ranks of this one's column.
  int64_t count = 0;
  for (const int rank : column_) count += shares[rank].values.count;
  const Values all_sums = spare_.reserve(device_, DType::kF32, count);
  Shares sums = shares;
  int64_t first = 0;
  for (size_t node = 0; node < nodes_.size(); ++node) {
    Values& sum = sums[column_[node]].values;
    sum = all_sums.slice(first, sum.count);
    first += sum.count;
    reduce(neighbours_, nodes_[node], shares, nullptr, 1, sum);
  }
  reduce(column_, column_, sums, plan.codec, scale, out);
}

void Algorithms::all_gather(const Share& own, const Plan& plan, const Shares& out) {
  if (plan.recipe != Recipe::kTwoLevel) return gather(world_, world_, own, plan.codec, out);
  gather(column_, column_, own, plan.codec, out);
  for (size_t node = 0; node < nodes_.size(); ++node) {
    gather(neighbours_, nodes_[node], out[column_[node]], nullptr, out);
  }
}

namespace {

/// Shares that end where the codecs' groups do.
std::vector<int64_t> whole_groups(int64_t count, int64_t ranks) {
  const int64_t most = round_up(ceil_div(count, ranks), kExactGroup);
  std::vector<int64_t> counts;
  counts.reserve(ranks);
  for (int64_t rank = 0; rank < ranks; ++rank) {
    counts.push_back(std::clamp<int64_t>(count - rank * most, 0, most));
  }
  return counts;
}

}  // namespace

void Algorithms::all_reduce(const Call& call, const Plan& plan) {
  if (plan.recipe == Recipe::kOneShot) {
    Stage stage{.codec = plan.codec, .sum = call.out, .scale = call.scale};
    stage.outflows.push_back({call.in, call.residual, others(world_)});
    stage.inflows.reserve(world_.size());
    for (const int rank : world_) stage.inflows.push_back({rank, call.in});
    return pipeline_.run(stage);
  }
  // A rank's own share is not encoded on its way into the sum, so that part of the residual is
  // free to serve the sum on its way out.
  const Shares shares =
      divide(call.in, whole_groups(call.in.count, std::ssize(world_)), call.residual);
  reduce_scatter(shares, plan, call.scale, shares[rank_].values);
  all_gather(shares[rank_], plan, shares);
}

void Algorithms::all_to_all(const Call& call, Codec* codec) {
  const Shares in = divide(call.in, call.in_counts, call.residual);
  const Shares out = divide(call.out, call.out_counts, nullptr);
  Stage stage{.codec = codec, .own = in[rank_].values};
  for (const int peer : others(world_)) {
    stage.outflows.push_back({in[peer].values, in[peer].residual, {peer}});
  }
  for (const int rank : world_) stage.inflows.push_back({rank, out[rank].values});
  pipeline_.run(stage);
}

void Algorithms::broadcast(const Call& call, const Plan& plan) {
  if (plan.recipe == Recipe::kOneShot) {
    Stage stage{.codec = plan.codec, .inflows = {{call.root, call.out}}};
    if (rank_ == call.root) stage.outflows.push_back({call.in, call.residual, others(world_)});
    return pipeline_.run(stage);
  }
  // The root deals shares out to the others, which pass them on among themselves.
  std::vector<int> takers = world_;
  std::erase(takers, call.root);
  if (takers.empty()) return;
  std::vector<int64_t> counts = whole_groups(call.in.count, std::ssize(takers));
  counts.insert(counts.begin() + call.root, 0);
  const Shares shares = divide(call.in, counts, nullptr);
  Stage deal{.codec = plan.codec};
  if (rank_ == call.root) {
    for (const int taker : takers) deal.outflows.push_back({shares[taker].values, {}, {taker}});
    return pipeline_.run(deal);
  }
  deal.inflows.push_back({call.root, shares[rank_].values});
  pipeline_.run(deal);
  if (takers.size() > 1) gather(takers, takers, shares[rank_], plan.codec, shares);
}

void Algorithms::native(const Call& call) {
  Collective collective{call.operation, call.in, call.out, call.root};
  const auto lies_in = [](const Values& share, const Values& whole) {
    const auto offset =
        reinterpret_cast<uintptr_t>(share.data) - reinterpret_cast<uintptr_t>(whole.data);
    return offset < static_cast<uintptr_t>(whole.bytes());
  };
  if (call.operation == Operation::kAllGather && lies_in(call.in, call.out)) {
    collective.in = spare_.reserve(device_, call.in.dtype, call.in.count);
    device_.copy(collective.in.data, call.in.data, call.in.bytes());
  } else if (call.operation == Operation::kReduceScatter && lies_in(call.out, call.in)) {
    collective.out = spare_.reserve(device_, call.out.dtype, call.out.count);
  }
  wire_.open();
  if (call.in.count == 0) return;
  wire_.run_native(collective);
  if (call.scale != 1 || collective.out.data != call.out.data) {
    kernels::sum(device_, {&collective.out, 1}, call.scale, call.out);
  }
  const int64_t ranks = std::ssize(world_);
  const int64_t ring = std::max(call.in.bytes(), call.out.bytes()) * (ranks - 1) / ranks;
  wire_.bytes_sent += call.operation == Operation::kAllReduce   ? 2 * ring
                      : call.operation == Operation::kBroadcast ? call.in.bytes()
                                                                : ring;
}

}  // namespace tare::comm
