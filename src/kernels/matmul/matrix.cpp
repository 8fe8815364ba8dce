#include "tare/matrix.h"

#include <algorithm>

#include "core/error.h"
#include "device/device_rows.h"
#include "kernels/matmul/shared_matrix.h"

namespace tare {

struct Packer::State {
  std::shared_ptr<SharedDevice> shared;
  Weights weights;
};

struct Matrix::State : SharedMatrix {};

Packer::Packer(const DeviceOptions& options) {
  state_ = std::make_shared<State>(State{
      std::make_shared<SharedDevice>(dev::open_batch_invariant(options).device), options.weights});
}

Matrix Packer::pack(std::span<const std::byte> data, DType dtype, int rows, int columns) const {
  const TensorSource source = view_of("the matrix", dtype, {rows, columns}, data);
  const auto& [shared, weights] = *state_;
  const std::scoped_lock lock(shared->in_use);
  return Matrix(std::make_shared<Matrix::State>(
      Matrix::State{{shared, kernels::pack(*shared->device, source, weights)}}));
}

int Matrix::rows() const { return state_->packed->info().rows; }

int Matrix::columns() const { return state_->packed->info().columns; }

std::string_view Matrix::format() const { return state_->packed->info().format; }

int64_t Matrix::bytes() const { return state_->packed->info().bytes; }

void Matrix::multiply(std::span<const float> x, std::span<float> out) const {
  const size_t batch = x.size() / columns();
  if (x.size() % columns() != 0 || out.size() != batch * rows()) {
    fail("a {} x {} matrix cannot turn {} values into {}", rows(), columns(), x.size(), out.size());
  }
  state_->use([&](dev::Device& device, const PackedMatrix& matrix) {
    constexpr size_t kPieceRows = 1024;
    for (size_t first = 0; first < batch; first += kPieceRows) {
      const size_t count = std::min(kPieceRows, batch - first);
      const DeviceRows operand(device, device.operand_type(matrix.info().dtype),
                               x.subspan(first * columns(), count * columns()), columns());
      const DeviceRows product(device, DType::kF32, operand->count, rows());
      matrix.multiply({*operand, IntoRows{*product}});
      std::ranges::copy(product.download(), &out[first * rows()]);
    }
  });
}

void Matrix::unpack(std::span<std::byte> into) const {
  const int64_t size = int64_t{rows()} * columns() * bytes_of(state_->packed->info().dtype);
  if (std::ssize(into) != size) fail("the matrix has {} bytes, not {}", size, into.size());
  state_->use([&](dev::Device&, const PackedMatrix& matrix) { matrix.unpack(into); });
}

}  // namespace tare
