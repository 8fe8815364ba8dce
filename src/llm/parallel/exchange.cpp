#include "llm/parallel/exchange.h"

#include <utility>

#include "compiler/launcher.h"

namespace tare {
namespace {

/// Collectives run on another stream than the device's.
void copy_and_wait(dev::Device& device, const Rows& from, const Rows& to) {
  kernels::elementwise(device, {.a = from, .out = to});
  device.synchronize();
}

/// Launches that do nothing but the experts' work, and then their sum over the ranks. They can run
/// on some rows at a time, since a token has the same place in all values that share a slot.
struct ExpertLaunches {
  const Exchange::ExpertSum* sum;
  size_t last;  ///< The launch of the sum.
};

/// Those that begin with launch `first`, if there are any.
std::optional<ExpertLaunches> expert_launches_from(const Plan& plan, size_t first) {
  const auto at = [&](size_t launch) -> const PlanNode& {
    return plan.nodes[plan.launches[launch].nodes[0]];
  };
  size_t combine = first;
  while (combine < plan.launches.size() && at(combine).is<fused::ExpertMatmul>()) ++combine;
  if (combine == first || combine + 1 >= plan.launches.size() || at(first).outputs_only) return {};
  const auto* collective = at(combine + 1).kernel.as<op::Collective>();
  const auto* sum = collective != nullptr ? collective->run.target<Exchange::ExpertSum>() : nullptr;
  if (sum == nullptr || !at(combine).is<fused::Combine>()) return {};
  return ExpertLaunches{sum, combine + 1};
}

}  // namespace

void op::Collective::launch(Launcher& at) const { run(at.device(), at.input(0), at.out()); }

void Exchange::connect(comm::Communicator& group) {
  group_ = &group;
  wire_device_ = comm::open_device(group.device());
  dispatcher_.emplace(group);
}

op::Collective Exchange::sum() {
  return {
      "all-reduce", [this](dev::Device& device, const Rows& x, const Rows& out) {
        copy_and_wait(device, x, out);
        // The padding between rows is zeros, and stays so.
        const comm::Values values{out.data, DType::kF32, (out.count - 1) * out.stride + out.width};
        // Both give the same bits. Measuring them would stall some request at each new size.
        const bool is_short = size == 2 || values.bytes() <= 32 << 10;
        group_->all_reduce(values,
                           {"none", is_short ? comm::Recipe::kOneShot : comm::Recipe::kTwoShot});
      }};
}

op::Collective Exchange::gather(Bounds bounds) {
  return {"all-gather",
          [this, bounds = std::move(bounds)](dev::Device& device, const Rows& x, const Rows& out) {
            device.synchronize();  // The last gather may still be read.
            const comm::Values all =
                gathered_.reserve(*wire_device_, DType::kF32, int64_t{out.count} * out.width);
            std::vector<Rows> parts;
            std::vector<int64_t> counts;
            for (int from = 0; from < size; ++from) {
              const int width = bounds[from + 1] - bounds[from];
              parts.push_back({static_cast<float*>(all.data) + int64_t{out.count} * bounds[from],
                               DType::kF32, out.count, width, width});
              counts.push_back(int64_t{out.count} * width);
            }
            copy_and_wait(device, x, parts[rank]);
            group_->all_gather({parts[rank].data, DType::kF32, counts[rank]}, all,
                               {"none", comm::Recipe::kOneShot}, counts);
            for (int from = 0; from < size; ++from) {
              kernels::elementwise(
                  device,
                  {.a = parts[from], .out = out.slice_columns(bounds[from], parts[from].width)});
            }
          }};
}

op::Collective Exchange::share(const Bounds& bounds) const {
  return {"share", [first = bounds[rank]](dev::Device& device, const Rows& x, const Rows& out) {
            kernels::elementwise(device, {.a = x.slice_columns(first, out.width), .out = out});
          }};
}

void Exchange::ExpertSum::operator()(dev::Device& device, const Rows& x, const Rows& out) const {
  exchange->sum().run(device, x, out);
}

// Every rank holds all the rows, so none has to be sent to its experts. What makes the round trip
// is the experts' result: each row's parts go to one rank, which answers with their sum.
void Exchange::ExpertSum::overlapped(dev::Device& device, const Rows& x, const Rows& out,
                                     const Make& make) const {
  const int ranks = exchange->size;
  dev::Device& on_wire = *exchange->wire_device_;
  // A rank stands for an expert. All have the same counts, so they cut them alike, and a chunk may
  // as well be made of the next rows of x.
  std::vector<int64_t> counts(ranks);
  for (int rank = 0; rank < ranks; ++rank) counts[rank] = (x.count + rank) / ranks;
  device.synchronize();  // The last gather may still be read.
  const comm::Values room =
      exchange->gathered_.reserve(on_wire, DType::kF32, ranks * counts[exchange->rank] * x.stride);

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
    device.synchronize();  // Collectives run on another stream than the device's.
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
    kernels::sum(on_wire, terms, 1, terms[0]);
    for (int rank = 1; rank < ranks; ++rank) {
      on_wire.copy(terms[rank].data, terms[0].data, terms[0].bytes());
    }
    on_wire.synchronize();
  };
  const auto unpack = [&](const comm::Chunk& chunk) {
    const Piece& piece = pieces[chunk.index];
    if (piece.count == 0) return;
    kernels::elementwise(device, {.a = x.slice(piece.first, piece.count),
                                  .out = out.slice(piece.first, piece.count)});
  };
  exchange->dispatcher_->run({counts, x.stride, pack, add, unpack, "none"});
}

void launch_overlapping(Executable& executable, const Batch& batch) {
  const Plan& plan = executable.plan();
  const Extent size = batch.size;
  size_t done = 0;
  const bool overlaps = size.prefill_rows > 0 && batch.adapters == nullptr;
  for (size_t i = 0; overlaps && i < plan.launches.size(); ++i) {
    const std::optional<ExpertLaunches> experts = expert_launches_from(plan, i);
    if (!experts) continue;
    executable.launch(batch, done, i);
    const auto make = [&](int first, int count) {
      const int prefilled = std::clamp(first + count - (size.rows - size.prefill_rows), 0, count);
      executable.launch(Batch({count, prefilled}), i, experts->last, first);
    };
    const int sum = plan.launches[experts->last].nodes[0];
    experts->sum->overlapped(executable.device(), executable.rows(plan.nodes[sum].inputs[0], size),
                             executable.rows({sum}, size), make);
    i = experts->last;
    done = i + 1;
  }
  executable.launch(batch, done, plan.launches.size());
}

}  // namespace tare
