#include "comm/pipeline.h"

#include <algorithm>
#include <utility>

#include "core/error.h"

namespace tare::comm {
namespace {

constexpr int64_t kPrefixBytes = 16;
constexpr int64_t kOverflow = -1;
constexpr int kAlignment = 64;

}  // namespace

void Pipeline::run(const Stage& stage) {
  const DType dtype =
      (stage.outflows.empty() ? stage.inflows.at(0).values : stage.outflows[0].values).dtype;
  const bool is_exact = stage.codec != nullptr && stage.codec->is_exact();
  stage_ = &stage;
  codec_ = is_exact && !stage.codec->takes(dtype) ? nullptr : stage.codec;
  prefix_ = codec_ != nullptr && (is_exact || codec_->frames_vary()) ? kPrefixBytes : 0;
  const bool is_bare = codec_ == nullptr && !stage.sum && !device_.is_gpu();
  slice_values_ = is_bare ? kBareSliceBytes * 8 / bits_of(dtype) : coded_slice_values_;

  int64_t longest = 1;
  for (const Inflow& inflow : stage.inflows) longest = std::max(longest, inflow.values.count);
  for (const Outflow& outflow : stage.outflows) {
    longest = std::max(longest, outflow.values.count);
    if (outflow.residual != nullptr) wire_.open();  // Encoding changes it, so agree first.
  }
  // Every rank starts slice k + 2, and then finishes slice k, so second rounds meet in one order.
  const int64_t slices = ceil_div(longest, slice_values_);
  const int64_t ahead = std::ssize(slots_) - 1;
  try {
    for (int64_t slice = 0; slice < slices + ahead; ++slice) {
      if (slice < slices) start(slots_[slice % slots_.size()], slice);
      if (slice >= ahead) finish(slots_[(slice - ahead) % slots_.size()], slice - ahead);
    }
  } catch (...) {
    for (Slot& slot : slots_) wire_.abandon(slot.round);
    wire_.abandon(second_round_);
    throw;
  }
}

Values Pipeline::slice_of(const Values& values, int64_t slice) const {
  const int64_t first = std::min(slice * slice_values_, values.count);
  return values.slice(first, std::min(slice_values_, values.count - first));
}

int64_t Pipeline::room_for(const Values& values) const {
  if (values.count == 0) return 0;
  if (codec_ == nullptr) return values.bytes();
  if (prefix_ == 0) return codec_->capacity(DType::kF32, values.count);
  // Room that is not sent costs nothing, and spares a second round.
  const int64_t free = wire_.traits().short_messages ? values.bytes() : 0;
  return prefix_ + std::max(free, codec_->capacity(values.dtype, values.count));
}

void Pipeline::start(Slot& slot, int64_t slice) {
  const Stage& stage = *stage_;
  int64_t bytes = 0;
  const auto lay_out = [&](const auto& flows, std::vector<Frame>& frames) {
    frames.clear();
    for (const auto& flow : flows) {
      frames.push_back({.room = room_for(slice_of(flow.values, slice))});
      bytes += round_up(frames.back().room, kAlignment);
    }
  };
  lay_out(stage.outflows, slot.outgoing);
  lay_out(stage.inflows, slot.incoming);
  const bool lands_in_place = codec_ == nullptr && !stage.sum;
  std::byte* memory = slot.memory.reserve(device_, lands_in_place ? 0 : bytes);
  const auto take = [&](const Frame& frame) {
    return std::exchange(memory, memory + round_up(frame.room, kAlignment));
  };

  slot.round.clear();
  for (size_t i = 0; i < stage.outflows.size(); ++i) {
    const Outflow& outflow = stage.outflows[i];
    const Values values = slice_of(outflow.values, slice);
    if (values.count == 0) continue;
    Frame& frame = slot.outgoing[i];
    Message message{0, values.data, frame.room};
    if (codec_ != nullptr) {
      message.data = frame.data = take(frame);
      float* residual = outflow.residual;
      encode(values, residual == nullptr ? nullptr : residual + slice * slice_values_, frame);
      if (wire_.traits().short_messages) {
        message.bytes = prefix_ + std::max<int64_t>(frame.length, 0);
      }
    }
    for (const int peer : outflow.peers) {
      message.peer = peer;
      slot.round.sends.push_back(message);
    }
  }
  for (size_t i = 0; i < stage.inflows.size(); ++i) {
    const Inflow& inflow = stage.inflows[i];
    Frame& frame = slot.incoming[i];
    if (frame.room == 0 || inflow.peer == wire_.rank()) continue;
    frame.data =
        lands_in_place ? static_cast<std::byte*>(slice_of(inflow.values, slice).data) : take(frame);
    frame.length = frame.room;
    slot.round.receives.push_back({inflow.peer, frame.data, frame.room});
  }
  wire_.start(slot.round);
}

void Pipeline::encode(Values values, float* residual, Frame& frame) {
  const Values bare = values;
  const bool feeds_back = residual != nullptr && !codec_->is_exact();
  if (feeds_back) {
    const Values owed{residual, DType::kF32, values.count};
    kernels::sum(device_, std::array{values, owed}, 1, owed);
    values = owed;
  } else if (!codec_->takes(values.dtype)) {
    const Values widened = floats_.reserve(device_, DType::kF32, values.count);
    kernels::sum(device_, {&values, 1}, 1, widened);
    values = widened;
  }
  const int64_t room = frame.room - prefix_;
  const std::optional<int64_t> length =
      codec_->encode(values, {frame.data + prefix_, static_cast<size_t>(room)}, wire_.stream());
  frame.length = length.value_or(kOverflow);
  if (prefix_ > 0 ? length && (*length < 0 || *length > room) : length != room) {
    fail("the codec {} reported a frame of {} bytes, in room for {}", codec_->name(), frame.length,
         room);
  }
  if (prefix_ > 0) {
    const std::array<int64_t, 2> prefix = {frame.length};
    device_.copy(frame.data, prefix.data(), kPrefixBytes);
  }
  if (feeds_back) {
    const Values got = floats_.reserve(device_, DType::kF32, values.count);
    length ? decode(frame, got) : kernels::sum(device_, {&bare, 1}, 1, got);
    kernels::keep_error(device_, residual, static_cast<const float*>(got.data), values.count);
  }
}

/// Brings the incoming frames' prefixes to the host, with one wait for them all.
void Pipeline::read_lengths(Slot& slot) {
  std::vector<Frame>& frames = slot.incoming;
  auto* lengths =
      static_cast<int64_t*>(lengths_.reserve(device_, DType::kI64, std::ssize(frames)).data);
  for (size_t i = 0; i < frames.size(); ++i) {
    if (frames[i].data != nullptr) device_.copy(&lengths[i], frames[i].data, sizeof *lengths);
  }
  device_.synchronize();
  for (size_t i = 0; i < frames.size(); ++i) {
    if (frames[i].data != nullptr) frames[i].length = lengths[i];
  }
}

void Pipeline::finish(Slot& slot, int64_t slice) {
  const Stage& stage = *stage_;
  wire_.finish(slot.round);
  if (prefix_ > 0) read_lengths(slot);
  const bool is_lossy = codec_ != nullptr && !codec_->is_exact();

  // Where each inflow's values will be: its destination, or for a sum, wherever is nearest.
  const int64_t count = stage.sum ? slice_of(*stage.sum, slice).count : 0;
  const int64_t stride = codec_ == nullptr ? 0 : round_up(4 * count, kAlignment);
  std::byte* decoded = decoded_.reserve(device_, stride * std::ssize(stage.inflows));
  targets_.clear();
  second_round_.clear();
  for (size_t i = 0; i < stage.inflows.size(); ++i) {
    const Inflow& inflow = stage.inflows[i];
    const Frame& frame = slot.incoming[i];
    Values& target = targets_.emplace_back(slice_of(inflow.values, slice));
    if (stage.sum) {
      target.data = codec_ == nullptr ? frame.data : decoded + i * stride;
      if (is_lossy && frame.length != kOverflow) target.dtype = DType::kF32;
    }
    if (prefix_ == 0 || frame.data == nullptr) continue;
    if (frame.length < kOverflow || frame.length > frame.room - prefix_) {
      fail(ErrorKind::kSystem, "rank {} sent a frame of {} bytes where {} fit", inflow.peer,
           frame.length, frame.room - prefix_);
    }
    if (frame.length == kOverflow) {
      second_round_.receives.push_back({inflow.peer, target.data, target.bytes()});
    }
  }
  for (size_t i = 0; i < stage.outflows.size(); ++i) {
    if (slot.outgoing[i].length != kOverflow) continue;
    const Values values = slice_of(stage.outflows[i].values, slice);
    for (const int peer : stage.outflows[i].peers) {
      second_round_.sends.push_back({peer, values.data, values.bytes()});
    }
  }
  if (const size_t messages = second_round_.sends.size() + second_round_.receives.size()) {
    overflows += static_cast<int>(messages);
    wire_.start(second_round_);
    wire_.finish(second_round_);
  }

  for (size_t i = 0; i < stage.inflows.size(); ++i) {
    Values& target = targets_[i];
    if (target.count == 0) continue;
    if (stage.inflows[i].peer != wire_.rank()) {
      if (codec_ != nullptr && slot.incoming[i].length >= 0) decode(slot.incoming[i], target);
    } else if (is_lossy && !stage.own && slot.outgoing[0].length != kOverflow) {
      decode(slot.outgoing[0], target);
    } else {
      const Values own = slice_of(stage.own ? *stage.own : stage.outflows[0].values, slice);
      if (stage.sum) target = own;
      if (own.data != target.data) device_.copy(target.data, own.data, own.bytes());
    }
  }
  if (count > 0) kernels::sum(device_, targets_, stage.scale, slice_of(*stage.sum, slice));
}

void Pipeline::decode(const Frame& frame, const Values& to) {
  const std::span<const std::byte> bytes(frame.data + prefix_, frame.length);
  if (codec_->takes(to.dtype)) return codec_->decode(bytes, to, wire_.stream());
  const Values wide = floats_.reserve(device_, DType::kF32, to.count);
  codec_->decode(bytes, wide, wire_.stream());
  kernels::sum(device_, {&wide, 1}, 1, to);
}

}  // namespace tare::comm
