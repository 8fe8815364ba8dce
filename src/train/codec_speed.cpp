#include "comm/cost_model.h"
#include "core/error.h"
#include "core/timing.h"
#include "tare/simulate.h"

namespace tare::train {

CodecSpeed measure_codec(std::string_view name, DType dtype, Device kind) {
  if (!is_computable(dtype)) fail("expected F32, BF16 or F16 gradients, not {}", name_of(dtype));
  const std::shared_ptr<dev::Device> device = comm::open_device(kind);
  device->borrow({});
  const int64_t count = device->is_gpu() ? comm::kMaxFrameValues : 4 << 20;
  comm::Workspace first;
  comm::Workspace second;
  const comm::Values in = first.reserve(*device, dtype, count);
  const comm::Values out = second.reserve(*device, dtype, count);
  comm::fill_with_sample(*device, in, 0);
  comm::fill_with_sample(*device, out, 1);
  const auto bytes = static_cast<double>(in.bytes());
  const auto speed_of = [&](const auto& work) {
    return bytes / least_seconds(4, [&] {
             work();
             device->synchronize();
           });
  };

  const double add = 2 * speed_of([&] { kernels::sum(*device, std::array{in, out}, 0.5F, out); });
  CodecSpeed speed{std::string(name), true, 1, add, add, add, device->model()};
  if (name == "none") return speed;
  const std::shared_ptr<comm::Codec> codec = comm::make_codec(name, device);
  if (!codec->takes(dtype)) fail("the codec {} does not take {}", name, name_of(dtype));
  comm::Workspace third;
  const int64_t room = std::max(in.bytes(), codec->capacity(dtype, count));
  const std::span<std::byte> frame(third.reserve(*device, room), room);
  int64_t length = room;
  speed.encode = speed_of([&] { length = codec->encode(in, frame, nullptr).value_or(room); });
  speed.decode = speed_of([&] { codec->decode(frame.first(length), out, nullptr); });
  speed.share = static_cast<double>(length) / bytes;
  speed.is_exact = codec->is_exact();
  return speed;
}

}  // namespace tare::train
