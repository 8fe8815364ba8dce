#include <numeric>

#include "core/error.h"
#include "sparse/tensor/factors.h"

namespace tare {
namespace {

const csr::ModeLayout& layout_in(const SparseTensor::State& tensor, int mode) {
  if (mode < 0 || mode >= std::ssize(tensor.shape))
    fail("mode is {}; expected 0 to {}", mode, tensor.shape.size() - 1);
  return *tensor.layouts[mode];
}

}  // namespace

SparseTensor::SparseTensor(std::span<const int64_t> shape, const View<1>& indices,
                           const View<1>& values, Repeats repeats, const DeviceOptions& device)
    : state_(std::make_shared<State>(device)) {
  const csr::Coordinates all = csr::read_coordinates(shape, indices, values, repeats);
  state_->shape = all.shape;
  state_->entries = static_cast<int>(all.values.size());
  state_->squares =
      std::inner_product(all.values.begin(), all.values.end(), all.values.begin(), 0.0);
  state_->layouts.resize(shape.size());
  state_->devices.host().pool.run(static_cast<int>(shape.size()), [&](int mode, int) {
    state_->layouts[mode] = std::make_unique<csr::ModeLayout>(all, mode);
  });
  for (const auto& layout : state_->layouts) layout->place_on(state_->devices.device());
}

std::vector<int64_t> SparseTensor::shape() const {
  return {state_->shape.begin(), state_->shape.end()};
}

int SparseTensor::entries() const { return state_->entries; }

int64_t SparseTensor::bytes(int mode) const { return layout_in(*state_, mode).bytes(); }

bool SparseTensor::has_fibres(int mode) const {
  return layout_in(*state_, mode).fibres.starts != nullptr;
}

void SparseTensor::mttkrp(int mode, std::span<const DenseRows> factors,
                          const DenseRows& out) const {
  const csr::ModeLayout& layout = layout_in(*state_, mode);
  if (factors.size() != state_->shape.size())
    fail("{} modes have {} factors", state_->shape.size(), factors.size());
  csr::Factors held(*state_, out.width);
  for (int each = 0; each < held.modes(); ++each) {
    const DenseRows& rows = each == mode ? out : factors[each];
    if (rows.dtype != DType::kF64 || rows.count != held.size(each) || rows.width != out.width) {
      fail("the matrix of mode {} is {} [{}, {}]; expected F64 [{}, {}]", each, name_of(rows.dtype),
           rows.count, rows.width, held.size(each), out.width);
    }
  }
  for (const int other : layout.others) held.set(other, held.padded(other, factors[other]));
  const csr::Dense product = held.mttkrp(mode);
  for (int64_t row = 0; row < out.count; ++row) {
    std::copy_n(&product(row, 0), out.width, static_cast<double*>(out.data) + row * out.stride);
  }
}

}  // namespace tare
