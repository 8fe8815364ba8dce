#include "sparse/operations.h"

#include "core/timing.h"

namespace tare::csr {
namespace {

/// Rows of sums that last for one operation, with room for a whole vector at the end of each.
class Sums {
 public:
  Sums(dev::Device& device, DType features, int count, int width)
      : rows_{nullptr, sum_type(features), count, width, round_up(int64_t{width}, 16)} {
    const int64_t bytes = rows_.bytes();
    if (bytes == 0) return;
    // The heap is quicker than the CPU's own allocator, which maps and zeroes pages.
    memory_ = device.is_gpu() ? device.allocate(bytes)
                              : Buffer(::operator new(bytes), bytes,
                                       [](void* data) { ::operator delete(data); });
    rows_.data = memory_.as();
  }

  const Rows& operator*() const { return rows_; }

 private:
  Rows rows_;
  Buffer memory_;
};

void merge(dev::Device& device, const Pattern& a, const Sums& partial, const Rows& out,
           Aggregation aggregation = Aggregation::kSum) {
  if (a.cut_row_count == 0) return;
  kernels::run_sparse_program(device,
                              {MergeSums{a, aggregation, *partial, out}, out.dtype, out.width});
}

}  // namespace

void aggregate(dev::Device& device, const Plan& a, SpmmCall call) {
  const bool is_tiled = a.tiled && call.x.dtype == DType::kBF16 &&
                        call.aggregation == Aggregation::kSum && call.values.data == nullptr;
  call.a = is_tiled ? a.tiled->cuts : a.pattern;
  call.values.positions = call.a.positions;
  if (call.values.data == nullptr) call.values = a.values;
  const Sums partial(device, call.x.dtype, call.a.slots, call.x.width);
  call.partial = *partial;
  if (is_tiled) {
    cuda::tiled_spmm(static_cast<dev::Cuda&>(device), {a.tiled->tiles, call.x, call.out, *partial});
  } else {
    kernels::spmm(device, call);
  }
  merge(device, call.a, partial, call.out, call.aggregation);
}

void max_backward(dev::Device& device, const Plan& a, const Plan& transpose,
                  const MaxBackward& call) {
  aggregate(device, a,
            {.values = call.values,
             .aggregation = Aggregation::kTies,
             .x = call.x,
             .out = call.shares,
             .own = call.out});
  kernels::run_sparse_program(
      device, {ShareAmongTies{a.pattern, call.of_out, call.shares}, call.x.dtype, call.x.width});
  aggregate(device, transpose,
            {.values = call.values,
             .aggregation = Aggregation::kWinners,
             .x = call.out,
             .out = call.of_x,
             .own = call.x,
             .shares = call.shares});
}

void sample_product(dev::Device& device, const Plan& a, const Rows& x, const Rows& y, void* out) {
  kernels::run_sparse_program(device, {Sddmm{a.pattern, x, y, out}, x.dtype, x.width});
}

void attend(dev::Device& device, const Plan& a, const Attention& attention) {
  const auto& [in, out, softmax] = attention;
  const int width = in.keys.width + in.values.width + 16 * in.heads;
  const Sums partial(device, out.dtype, a.pattern.slots, out.width);
  const Sums partial_softmax(device, out.dtype, a.pattern.slots, softmax.width);
  const Attend program{a.pattern, in, out, softmax, *partial, *partial_softmax};
  kernels::run_sparse_program(device, {program, out.dtype, width});
  kernels::run_sparse_program(device, {MergeAttention{a.pattern, program}, out.dtype, width});
}

void attend_backward(dev::Device& device, const Plan& a, const Plan& transpose,
                     const Attention& attention, const AttentionGradients& of) {
  const auto& [in, out, softmax] = attention;
  const int width = 2 * (in.keys.width + in.values.width + 16 * in.heads);
  const Sums expected(device, out.dtype, out.count, in.heads);

  const Sums of_queries(device, out.dtype, a.pattern.slots, of.queries.width);
  const AttendBackward<false> over_rows{a.pattern,  in,          out, softmax, of.out, *expected,
                                        of.queries, *of_queries, {},  {},      of.bias};
  kernels::run_sparse_program(device, {over_rows, out.dtype, width});
  merge(device, a.pattern, of_queries, of.queries);

  const Sums of_keys(device, out.dtype, transpose.pattern.slots, of.keys.width);
  const Sums of_values(device, out.dtype, transpose.pattern.slots, of.values.width);
  const AttendBackward<true> over_columns{
      transpose.pattern, in,      out,      softmax,   of.out,
      *expected,         of.keys, *of_keys, of.values, *of_values};
  kernels::run_sparse_program(device, {over_columns, out.dtype, width});
  merge(device, transpose.pattern, of_keys, of.keys);
  merge(device, transpose.pattern, of_values, of.values);
}

void mttkrp(dev::Device& device, MttkrpCall call) {
  const Sums partial(device, DType::kF64, call.x.a.slots, call.out.width);
  call.partial = *partial;
  kernels::mttkrp(device, call);
  merge(device, call.x.a, partial, call.out);
}

bool are_tiles_faster(dev::Device& device, Plan& a, int rows, int columns) {
  constexpr int kWidth = 128;
  Rows x{nullptr, DType::kBF16, columns, kWidth, kWidth};
  Rows out{nullptr, DType::kBF16, rows, kWidth, kWidth};
  const Buffer memory = device.allocate(x.bytes() + out.bytes());
  x.data = memory.as();
  out.data = memory.as() + x.bytes();
  // A borrowed allocator gives any bits, and tiles are slow on NaNs.
  device.upload(x.data, std::vector<std::byte>(x.bytes()));
  const auto seconds = [&] {
    return least_seconds(5, [&] {
      aggregate(device, a, {.x = x, .out = out});
      device.synchronize();
    });
  };
  const double with_tiles = seconds();
  const std::optional<Plan::Tiled> tiled = std::exchange(a.tiled, std::nullopt);
  const double without = seconds();
  a.tiled = tiled;
  return first_about_quickest({without, with_tiles}) == 1;
}

}  // namespace tare::csr
