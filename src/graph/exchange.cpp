#include "graph/exchange.h"

#include <utility>

#include "kernels/backend.h"

namespace tare {
namespace {

/// Collectives run on another stream than the backend's.
void copy_and_wait(Backend& backend, const Rows& from, const Rows& to) {
  backend.elementwise({.a = from, .out = to});
  backend.download({}, nullptr);
}

}  // namespace

void Exchange::connect(comm::Communicator& group) {
  group_ = &group;
  kernels_ = comm::open_kernels(group.device());
  trips_.emplace(group);
}

op::Opaque Exchange::sum() {
  return {
      "all-reduce", [this](Backend& backend, const Rows& x, const Rows& out) {
        copy_and_wait(backend, x, out);
        // The padding between rows is zeros, and stays so.
        const comm::Values values{out.data, DType::kF32, (out.count - 1) * out.stride + out.width};
        // Both give the same bits. Measuring them would stall some request at each new size.
        const bool is_short = size == 2 || values.bytes() <= 32 << 10;
        group_->all_reduce(values,
                           {"none", is_short ? comm::Recipe::kOneShot : comm::Recipe::kTwoShot});
      }};
}

op::Opaque Exchange::gather(Bounds bounds) {
  return {"all-gather",
          [this, bounds = std::move(bounds)](Backend& backend, const Rows& x, const Rows& out) {
            backend.download({}, nullptr);  // The last gather may still be read.
            const comm::Values all =
                gathered_.reserve(*kernels_, DType::kF32, int64_t{out.count} * out.width);
            std::vector<Rows> parts;
            std::vector<int64_t> counts;
            for (int from = 0; from < size; ++from) {
              const int width = bounds[from + 1] - bounds[from];
              parts.push_back({static_cast<float*>(all.data) + int64_t{out.count} * bounds[from],
                               DType::kF32, out.count, width, width});
              counts.push_back(int64_t{out.count} * width);
            }
            copy_and_wait(backend, x, parts[rank]);
            group_->all_gather({parts[rank].data, DType::kF32, counts[rank]}, all,
                               {"none", comm::Recipe::kOneShot}, counts);
            for (int from = 0; from < size; ++from) {
              backend.elementwise(
                  {.a = parts[from], .out = out.slice_columns(bounds[from], parts[from].width)});
            }
          }};
}

op::Opaque Exchange::share(const Bounds& bounds) const {
  return {"share", [first = bounds[rank]](Backend& backend, const Rows& x, const Rows& out) {
            backend.elementwise({.a = x.slice_columns(first, out.width), .out = out});
          }};
}

void Exchange::ExpertSum::operator()(Backend& backend, const Rows& x, const Rows& out) const {
  exchange->sum().run(backend, x, out);
}

// Every rank holds all the rows, so none has to be sent to its experts. What makes the round trip
// is the experts' result: each row's parts go to one rank, which answers with their sum.
void Exchange::ExpertSum::overlapped(Backend& backend, const Rows& x, const Rows& out,
                                     const Make& make) const {
  const int ranks = exchange->size;
  comm::Kernels& kernels = *exchange->kernels_;
  // A rank is a station. All have the same counts, so they cut them alike, and a chunk may as well
  // be made of the next rows of x.
  std::vector<int64_t> counts(ranks);
  for (int rank = 0; rank < ranks; ++rank) counts[rank] = (x.count + rank) / ranks;
  backend.download({}, nullptr);  // The last gather may still be read.
  const comm::Values room =
      exchange->gathered_.reserve(kernels, DType::kF32, ranks * counts[exchange->rank] * x.stride);

  struct Piece {
    int first = 0;
    int count = 0;
    comm::Values parts;  // One from each rank.
  };
  std::vector<Piece> pieces;
  int made = 0;
  const auto pack = [&](const comm::Chunk& chunk) {
    Piece piece{.first = made};
    for (const comm::RowRange& range : chunk.departures) piece.count += range.count;
    const auto [first, count] = chunk.arrivals[0];
    piece.parts = room.slice(ranks * first * x.stride, ranks * count * x.stride);
    pieces.push_back(piece);
    made += piece.count;
    if (piece.count > 0) make(piece.first, piece.count);
    backend.download({}, nullptr);  // Collectives run on another stream than the backend's.
    // The padding between rows is zeros, and stays so.
    return comm::ChunkMemory{{x.row(piece.first), DType::kF32, piece.count * x.stride},
                             piece.parts};
  };
  const auto add = [&](const comm::Chunk& chunk) {
    const comm::Values& parts = pieces[chunk.index].parts;
    const int64_t count = parts.count / ranks;
    if (count == 0) return;
    std::vector<comm::Values> terms(ranks);
    for (int rank = 0; rank < ranks; ++rank) terms[rank] = parts.slice(rank * count, count);
    kernels.sum(terms, 1, terms[0]);
    for (int rank = 1; rank < ranks; ++rank) {
      kernels.copy(terms[rank].data, terms[0].data, terms[0].bytes());
    }
    kernels.synchronize();
  };
  const auto unpack = [&](const comm::Chunk& chunk) {
    const Piece& piece = pieces[chunk.index];
    if (piece.count == 0) return;
    backend.elementwise(
        {.a = x.slice(piece.first, piece.count), .out = out.slice(piece.first, piece.count)});
  };
  exchange->trips_->run({counts, x.stride, pack, add, unpack, "none"});
}

std::optional<ExpertLaunches> expert_launches_from(const Plan& plan, size_t first) {
  const auto op_at = [&](size_t launch) -> const Node::Op& {
    return plan.nodes[plan.launches[launch].nodes[0]].op;
  };
  size_t mix = first;
  while (mix < plan.launches.size() && std::holds_alternative<op::ExpertMatmul>(op_at(mix))) ++mix;
  if (mix == first || mix + 1 >= plan.launches.size()) return std::nullopt;
  const auto* opaque = std::get_if<op::Opaque>(&op_at(mix + 1));
  const auto* sum = opaque != nullptr ? opaque->run.target<Exchange::ExpertSum>() : nullptr;
  if (sum == nullptr || !std::holds_alternative<op::Mix>(op_at(mix))) return std::nullopt;
  return ExpertLaunches{sum, mix + 1};
}

}  // namespace tare
