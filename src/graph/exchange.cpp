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

}  // namespace tare
