#include "sparse/tensor/factors.h"

#include <numeric>

#include "core/error.h"
#include "sparse/operations.h"
#include "tare/collectives.h"
#include "tare/paths.h"

namespace tare::csr {
namespace {

constexpr int kMostRank = 1024;
/// Threads share a tall matrix in blocks of so many rows, and so no sum depends on them.
constexpr int64_t kBlockRows = 2048;

auto block_of(auto& tall, int index) {
  return tall.middleRows(index * kBlockRows,
                         std::min(kBlockRows, tall.rows() - index * kBlockRows));
}

int blocks_in(const Dense& tall) {
  return static_cast<int>(ceil_div(int64_t{tall.rows()}, kBlockRows));
}

}  // namespace

Factors::Factors(SparseTensor::State& tensor, int64_t rank, comm::Communicator* ranks)
    : tensor_(tensor),
      lock_(tensor.in_use),
      device_(tensor.devices.device()),
      rank_(static_cast<int>(rank)),
      ranks_(ranks),
      on_host_(modes()) {
  if (rank < 1 || rank > kMostRank) fail("rank is {}; expected 1 to {}", rank, kMostRank);
  const int64_t row_bytes = width() * sizeof(double);
  const int longest = std::ranges::max(tensor.shape);
  const double rows =
      3 * std::accumulate(tensor.shape.begin(), tensor.shape.end(), 0.0) + 4.0 * longest;
  require_host_memory(fmt::format("a model of rank {}", rank),
                      rows * static_cast<double>(row_bytes));
  for (const int size : tensor.shape) on_device_.push_back(device_.allocate(size * row_bytes));
  out_ = device_.allocate(longest * row_bytes);
}

void Factors::set(int mode, Dense factor) {
  on_host_[mode] = std::move(factor);
  device_.upload(on_device_[mode].as(),
                 std::as_bytes(std::span(on_host_[mode].data(), on_host_[mode].size())));
}

Dense Factors::padded(int mode, const DenseRows& rows) const {
  Dense factor = Dense::Zero(size(mode), width());
  for (int64_t row = 0; row < rows.count; ++row) {
    std::copy_n(static_cast<const double*>(rows.data) + row * rows.stride, rank_, &factor(row, 0));
  }
  return factor;
}

MttkrpCall Factors::call_for(int mode) {
  const ModeLayout& layout = *tensor_.layouts[mode];
  MttkrpCall call{
      layout.fibres, layout.values, {}, {out_.as(), DType::kF64, size(mode), width(), width()}};
  for (size_t i = 0; i < layout.others.size(); ++i)
    call.factors[i] = on_device_[layout.others[i]].as<double>();
  return call;
}

Dense Factors::run(const MttkrpCall& call) {
  Dense out(call.out.count, width());
  csr::mttkrp(device_, call);
  const std::span all(out.data(), out.size());
  device_.download(std::as_writable_bytes(all), out_.as());
  sum_over_ranks(all);
  return out;
}

Dense Factors::mttkrp(int mode) { return run(call_for(mode)); }

Dense Factors::mttkrp_of_model(int mode, const Dense& own) {
  if (predicted_.bytes() == 0)
    predicted_ = device_.allocate((tensor_.entries + int64_t{1}) * sizeof(double));
  MttkrpCall call = call_for(mode);
  device_.upload(out_.as(), std::as_bytes(std::span(own.data(), own.size())));
  kernels::predict_entries(device_, {call, out_.as<double>(), predicted_.as<double>()});
  call.values = {predicted_.as(), DType::kF64};
  return run(call);
}

// The collectives' own sums are in F32.
void Factors::sum_over_ranks(std::span<double> values) const {
  if (ranks_ == nullptr) return;
  const int64_t share = ceil_div(std::ssize(values), int64_t{ranks_->size()});
  std::vector<double> all(values.begin(), values.end());
  all.resize(share * ranks_->size());
  std::vector<double> parts(all.size());
  const comm::Values whole{all.data(), DType::kF64, std::ssize(all)};
  ranks_->all_to_all(whole, {parts.data(), DType::kF64, whole.count});
  for (int64_t i = share; i < whole.count; ++i) parts[i % share] += parts[i];
  ranks_->all_gather({parts.data(), DType::kF64, share}, whole);
  std::copy_n(all.begin(), values.size(), values.begin());
}

Dense Factors::inner_product(const Dense& a, const Dense& b) {
  std::vector<Dense> parts(blocks_in(a));
  tensor_.devices.host().pool.run(blocks_in(a), [&](int index, int) {
    parts[index].noalias() = block_of(a, index).transpose() * block_of(b, index);
  });
  for (size_t index = 1; index < parts.size(); ++index) parts[0] += parts[index];
  return parts[0];
}

Dense Factors::product(const Dense& a, const Dense& b) {
  Dense out(a.rows(), b.cols());
  tensor_.devices.host().pool.run(blocks_in(a), [&](int index, int) {
    block_of(out, index).noalias() = block_of(a, index) * b;
  });
  return out;
}

}  // namespace tare::csr
