#include "tare/guest_matrix.h"

#include <stdexcept>

#include "core/error.h"
#include "kernels/matmul/bf16_rows.h"
#include "kernels/matmul/shared_matrix.h"
#include "layouts/panel.h"
#include "layouts/tile.h"

namespace tare {
namespace {

static_assert(kPanelRows == kTileRows, "unpack() has one rule for both devices");

Rows checked(const char* name, const Bf16Rows& rows, int width) {
  if (rows.count < 0 || rows.stride < width || (rows.data == nullptr && rows.count > 0)) {
    fail("{} has {} rows, {} values apart, at {}; expected rows of {} values", name, rows.count,
         rows.stride, rows.data, width);
  }
  return {rows.data, DType::kBF16, rows.count, width, rows.stride};
}

}  // namespace

struct GuestMatrix::State : SharedMatrix {
  bool on_gpu = false;
  TileShape shape{};
  int gpu = 0;

  /// Rows that a GPU reads or writes 16 bytes at a time, up to the end of their last tile.
  [[nodiscard]] Rows tiled(const char* name, const Bf16Rows& rows) const {
    if (on_gpu && (reinterpret_cast<uintptr_t>(rows.data) % 16 != 0 || rows.stride % 8 != 0)) {
      fail("the rows of {} do not begin at multiples of 16 bytes", name);
    }
    return checked(name, rows, on_gpu ? static_cast<int>(shape.stride()) : shape.columns);
  }

  template <class Work>
  void run(int rows, const Executor& executor, const Work& work) const {
    if (rows == 0) return;
    if (on_gpu && current_gpu() != gpu) {
      fail("the matrix is on GPU {}, but the current one is GPU {}", gpu, current_gpu());
    }
    use([&](dev::Device& device, const PackedMatrix& matrix) {
      device.borrow(executor);
      work(device, matrix);
    });
  }
};

GuestMatrix::GuestMatrix(Device device, const Bf16Rows& weights, int columns,
                         const Allocate& allocate, const Executor& executor)
    : state_(std::make_unique<State>()) {
  if (device == Device::kAuto) fail("a guest matrix needs the device of its memory, not auto");
  require_matrix({"the matrix", DType::kBF16, {weights.count, columns}, {}});
  const Allocator allocator = [&allocate, state = state_.get()](int64_t bytes) {
    if (state->packed)
      throw std::logic_error("a guest matrix may allocate only while it is packed");
    const std::shared_ptr<void> memory = allocate(bytes);
    if (!memory || reinterpret_cast<uintptr_t>(memory.get()) % 64 != 0) {
      fail("the allocator gave {} for {}; expected a multiple of 64", memory.get(),
           describe_bytes(bytes));
    }
    return Buffer(memory.get(), bytes, [memory](void*) {});
  };
  state_->on_gpu = device == Device::kCuda;
  state_->shape = {weights.count, columns};
  const Rows all = checked("the matrix", weights, columns);
  state_->owner = std::make_shared<SharedDevice>(dev::open_borrowing(device, allocator));
  if (state_->on_gpu) state_->gpu = current_gpu();
  state_->owner->device->borrow(executor);
  state_->packed = kernels::pack_bf16(*state_->owner->device, all);
}

GuestMatrix::~GuestMatrix() = default;

int GuestMatrix::rows() const { return state_->shape.rows; }

int GuestMatrix::columns() const { return state_->shape.columns; }

std::string_view GuestMatrix::format() const { return state_->packed->info().format; }

int64_t GuestMatrix::bytes() const { return state_->packed->info().bytes; }

int GuestMatrix::padded_rows() const {
  return state_->on_gpu ? state_->shape.padded_rows() : rows();
}

int GuestMatrix::padded_columns() const {
  return state_->on_gpu ? static_cast<int>(state_->shape.stride()) : columns();
}

void GuestMatrix::multiply(const Bf16Rows& x, const void* bias, const Bf16Rows& out,
                           const Executor& executor) const {
  if (x.count != out.count) fail("x has {} rows, and out has {}", x.count, out.count);
  state_->run(x.count, executor, [&](dev::Device& device, const PackedMatrix& matrix) {
    kernels::multiply_bf16(device, matrix, state_->tiled("x", x).slice_columns(0, columns()),
                           static_cast<const BFloat16*>(bias), checked("out", out, rows()));
  });
}

void GuestMatrix::multiply_untransposed(const Bf16Rows& x, const Bf16Rows& out,
                                        const Executor& executor) const {
  if (x.count != out.count) fail("x has {} rows, and out has {}", x.count, out.count);
  state_->run(x.count, executor, [&](dev::Device& device, const PackedMatrix& matrix) {
    kernels::multiply_untransposed_bf16(device, matrix, checked("x", x, rows()),
                                        checked("out", out, columns()));
  });
}

void GuestMatrix::gather(const int32_t* ids, const Bf16Rows& out, const Executor& executor) const {
  state_->run(out.count, executor, [&](dev::Device& device, const PackedMatrix& matrix) {
    kernels::gather_bf16(device, matrix, ids, checked("out", out, columns()));
  });
}

void GuestMatrix::unpack(int first, const Bf16Rows& out, const Executor& executor) const {
  const int64_t end = int64_t{first} + out.count;
  if (first < 0 || first % kTileRows != 0 || end > padded_rows() ||
      (end % kTileRows != 0 && end != padded_rows())) {
    fail("cannot unpack rows {} to {} of {}: expected multiples of {}", first, end, padded_rows(),
         kTileRows);
  }
  state_->run(out.count, executor, [&](dev::Device&, const PackedMatrix& matrix) {
    matrix.unpack_rows(first, state_->tiled("out", out));
  });
}

}  // namespace tare
