#include "codecs/array/workers.h"

#include <fmt/ranges.h>

#include "core/machine.h"

namespace tare::array {
namespace {

int threads_for(int threads, int64_t bytes) {
  constexpr int64_t kBytesForAThread = 1 << 20;
  if (threads < 0 || threads > kMaxThreads) {
    fail("threads is {}; expected 1 to {}, or 0 for all cores", threads, kMaxThreads);
  }
  const int64_t useful = bytes / kBytesForAThread;
  if (useful <= 1) return 1;
  return static_cast<int>(std::min<int64_t>(useful, threads == 0 ? available_cores() : threads));
}

}  // namespace

Workers::Workers(Device where, const Options& options, int64_t bytes)
    : host_(threads_for(options.threads, bytes)), rooms_(host_.threads()) {
  if (where == Device::kAuto) fail("an array needs the device of its memory, not auto");
  if (where == Device::kCpu) return;
  opened_ = dev::open_borrowing(where);
  gpu_ = opened_.get();
  gpu_->borrow({.stream = options.stream});
}

Workers::Workers(dev::Device& device)
    : host_(1), gpu_(device.is_gpu() ? &device : nullptr), rooms_(1) {}

int64_t Workers::tiles_at_once(int width) const {
  return gpu_ != nullptr ? 1024 / width : std::max(kGroupTiles, 4 * host_.threads());
}

TileChunks Workers::encode_exact(const Entry& entry, const Field& values, int worker) {
  Room& room = room_of(worker);
  {
    const auto turn = take_turn();
    kernels::download_field(device(), values,
                            Field::packed(room.values.data(), values.width, values.shape));
  }
  return format_exact_tile(entry, room.values.first(values.bytes()), room.coder);
}

void Workers::decode_exact(ConstBytes chunk, const Box& box, const Field& values, int worker) {
  Room& room = room_of(worker);
  const Field tile = Field::packed(room.values.data(), values.width, box.shape);
  decode_exact_tile(chunk, room.values.first(tile.bytes()), room.coder);
  const Box wanted = box.within(values.shape);
  const auto turn = take_turn();
  kernels::upload_field(device(), tile.part(wanted.from(box.origin)), values.part(wanted));
}

Workers::Room& Workers::room_of(int worker) {
  std::optional<Room>& room = rooms_[worker];
  return room ? *room : room.emplace();
}

std::unique_lock<std::mutex> Workers::take_turn() {
  return gpu_ != nullptr ? std::unique_lock(gpu_mutex_) : std::unique_lock<std::mutex>();
}

Description describe(const View& view) {
  Description array{.dtype = view.dtype, .rank = static_cast<int>(view.shape.size())};
  if (array.rank > kAxes) fail("an array may have {} axes, not {}", kAxes, array.rank);
  if (!can_store(view.dtype)) fail("an array cannot be of {}", name_of(view.dtype));
  if (!view.strides.empty() && view.strides.size() != view.shape.size()) {
    fail("an array of {} axes has {} strides", array.rank, view.strides.size());
  }
  int64_t values = 1;
  for (const int64_t length : view.shape) {
    if (length < 0 || length > kMaxValues / values) {
      fail("an array may have 0 to 2^48 values, not the shape [{}]", fmt::join(view.shape, ", "));
    }
    values *= std::max<int64_t>(length, 1);
  }
  std::ranges::copy_backward(view.shape, std::end(array.shape.of));
  return array;
}

Field field_of(const View& view) {
  const Description array = describe(view);
  Field field = Field::packed(view.data, array.width(), array.shape);
  std::ranges::copy_backward(view.strides, std::end(field.strides.of));
  if (field.bytes() > 0 &&
      (view.data == nullptr || std::bit_cast<uintptr_t>(view.data) % field.width != 0)) {
    fail("an array's values must begin at a multiple of {} bytes, other than 0", field.width);
  }
  return field;
}

std::optional<double> absolute(const Bound& bound, double range) {
  std::optional<double> tightest;
  const auto take = [&](const char* name, std::optional<double> error, double scale) {
    if (!error) return;
    if (!(*error >= 0) || std::isinf(*error)) {
      fail("{} must be a finite number of at least 0, not {}", name, *error);
    }
    tightest = std::min(tightest.value_or(std::numeric_limits<double>::max()), *error * scale);
  };
  take("abs_error", bound.abs_error, 1);
  take("rel_error", bound.rel_error, range);
  return tightest;
}

}  // namespace tare::array
