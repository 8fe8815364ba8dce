#include "tare/packer.h"

#include <map>
#include <mutex>
#include <new>

#include "codecs/wire/kernels.h"
#include "core/error.h"

namespace tare::train {
namespace {

using comm::Values;

std::shared_ptr<void> from_heap(int64_t bytes) {
  return {::operator new(bytes), [](void* memory) { ::operator delete(memory); }};
}

void require_floats(DType dtype) {
  if (!is_computable(dtype)) fail("expected F32, BF16 or F16 values, not {}", name_of(dtype));
}

/// One thread's device and codecs.
class Coder {
 public:
  explicit Coder(Device kind) : device_(comm::open_device(kind)) {}

  dev::Device& device() { return *device_; }

  comm::Codec& codec(const std::string& name) {
    std::shared_ptr<comm::Codec>& found = codecs_[name];
    if (!found) found = comm::make_codec(name, device_);
    return *found;
  }

 private:
  std::shared_ptr<dev::Device> device_;
  std::map<std::string, std::shared_ptr<comm::Codec>> codecs_;
};

}  // namespace

int64_t PackedValues::bytes() const {
  int64_t total = 0;
  for (const Frame& frame : frames_) total += frame.bytes;
  return total;
}

class Packer::State {
 public:
  using Frame = PackedValues::Frame;

  State(Device kind, Allocate allocate)
      : device_(comm::open_device(kind)),
        allocate_(allocate ? std::move(allocate) : from_heap),
        // A frame for the CPU stays in the cache, and is small enough for the heap to recycle.
        frame_values_(device_->is_gpu() ? 16 << 20 : 32 << 10) {}

  [[nodiscard]] int64_t frames_for(int64_t count) const { return ceil_div(count, frame_values_); }

  /// Calls work(coder, index, slice) for each frame's slice of the values.
  template <class Work>
  void for_each_frame(const Values& values, const Executor& executor, const Work& work) {
    const std::scoped_lock lock(mutex_);
    device_->borrow(executor);
    const int threads = device_->is_gpu() ? 1 : device_->threads();
    while (std::ssize(coders_) < threads) coders_.emplace_back(device_->kind());
    const auto task = [&](int index, int worker) {
      const int64_t first = index * frame_values_;
      coders_[worker].device().borrow({.stream = executor.stream});
      work(coders_[worker], index,
           values.slice(first, std::min(frame_values_, values.count - first)));
    };
    const int frames = static_cast<int>(frames_for(values.count));
    if (threads > 1 && frames > 1) return static_cast<dev::Cpu&>(*device_).pool.run(frames, task);
    for (int index = 0; index < frames; ++index) task(index, 0);
  }

  Frame encode(Coder& coder, const PackedValues& packed, Values values, CUstream_st* stream) const {
    comm::Codec& codec = coder.codec(packed.codec_);
    std::shared_ptr<void> rounded;
    if (values.dtype != packed.dtype_) {
      rounded = allocate_(values.count * bytes_of(packed.dtype_));
      const Values to{rounded.get(), packed.dtype_, values.count};
      kernels::sum(coder.device(), {&values, 1}, 1, to);
      values = to;
    }
    const auto copy_of = [&](const void* data, int64_t bytes, bool is_coded) {
      Frame frame{allocate_(bytes), bytes, is_coded};
      coder.device().copy(frame.memory.get(), data, bytes);
      return frame;
    };
    const int64_t least = codec.capacity(values.dtype, values.count);
    if (codec.takes(values.dtype) && least < values.bytes()) {
      const int64_t room = codec.is_exact() ? values.bytes() : least;
      const std::shared_ptr<void> memory = allocate_(room);
      const std::optional<int64_t> length = codec.encode(
          values, {static_cast<std::byte*>(memory.get()), static_cast<size_t>(room)}, stream);
      if (length == room) return {memory, room, true};
      if (length) return copy_of(memory.get(), *length, true);
    }
    return copy_of(values.data, values.bytes(), false);
  }

  void decode(Coder& coder, const PackedValues& packed, const Frame& frame, const Values& out,
              CUstream_st* stream) const {
    Values held{frame.memory.get(), packed.dtype_, out.count};
    std::shared_ptr<void> decoded;
    if (frame.is_coded) {
      if (held.dtype != out.dtype) decoded = allocate_(held.bytes());
      held.data = decoded ? decoded.get() : out.data;
      coder.codec(packed.codec_)
          .decode({static_cast<std::byte*>(frame.memory.get()), static_cast<size_t>(frame.bytes)},
                  held, stream);
    }
    if (held.dtype != out.dtype) {
      kernels::sum(coder.device(), {&held, 1}, 1, out);
    } else if (held.data != out.data) {
      coder.device().copy(out.data, held.data, held.bytes());
    }
  }

 private:
  std::shared_ptr<dev::Device> device_;
  Allocate allocate_;
  int64_t frame_values_;
  std::vector<Coder> coders_;
  std::mutex mutex_;
};

Packer::Packer(Device device, Allocate allocate) {
  if (device == Device::kCuda && !allocate) fail("packing on a GPU needs an allocator");
  state_ = std::make_unique<State>(device, std::move(allocate));
}

Packer::~Packer() = default;

PackedValues Packer::pack(const Values& values, std::string_view codec, DType held_as,
                          const Executor& executor) {
  require_floats(values.dtype);
  require_floats(held_as);
  if (values.count < 0) fail("cannot pack {} values", values.count);
  PackedValues packed;
  packed.codec_ = codec;
  packed.dtype_ = held_as;
  packed.count_ = values.count;
  packed.frames_.resize(state_->frames_for(values.count));
  state_->for_each_frame(values, executor, [&](Coder& coder, int index, const Values& slice) {
    packed.frames_[index] = state_->encode(coder, packed, slice, executor.stream);
  });
  return packed;
}

void Packer::unpack(const PackedValues& packed, const Values& out, const Executor& executor) {
  require_floats(out.dtype);
  if (out.count != packed.count_) {
    fail("{} values were packed, and there is room for {}", packed.count_, out.count);
  }
  state_->for_each_frame(out, executor, [&](Coder& coder, int index, const Values& slice) {
    state_->decode(coder, packed, packed.frames_.at(index), slice, executor.stream);
  });
}

}  // namespace tare::train
