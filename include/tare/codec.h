// How tensors are written on the wire. A codec of one's own implements `Codec`, and is named in
// `CommunicatorOptions::codecs`.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>

#include "tare/device.h"
#include "tare/view.h"

struct CUstream_st;

namespace tare::comm {

using Values = View<1>;

/// The most values that one call of a codec is given.
constexpr std::int64_t kMaxFrameValues = 1 << 25;

/// Turns values into a frame of bytes, and back. Both lie in the memory of one device, and a frame
/// begins at a multiple of 16 bytes. On a GPU a method queues its work on `stream`. One thread at a
/// time uses a codec.
class TARE_API Codec {
 public:
  virtual ~Codec() = default;

  /// Ranks compare names, so give another layout another name.
  [[nodiscard]] virtual std::string_view name() const = 0;

  /// Whether decoding gives back the very bits.
  [[nodiscard]] virtual bool is_exact() const { return false; }

  /// Whether the codec reads and writes this type: F32, BF16 or F16. Other types reach a lossy
  /// codec as F32, and pass by an exact one.
  [[nodiscard]] virtual bool takes(DType dtype) const { return dtype == DType::kF32; }

  /// The bytes to set aside for a frame. A lossy codec's do not depend on the type.
  [[nodiscard]] virtual std::int64_t capacity(DType dtype, std::int64_t count) const = 0;

  /// `frame` has capacity() bytes or more. Returns how many were used. A codec whose frames vary
  /// returns nothing if the values do not fit. They then travel as they are, in a second round.
  virtual std::optional<std::int64_t> encode(const Values& values, std::span<std::byte> frame,
                                             CUstream_st* stream) = 0;

  /// Equal frames must give equal bits on every rank. A lossy codec may be asked for another type
  /// than it encoded, and must bring NaN and infinity through as one or the other.
  virtual void decode(std::span<const std::byte> frame, const Values& values,
                      CUstream_st* stream) = 0;

  /// Whether a frame may be shorter than its capacity, or not fit at all. An exact codec's may.
  [[nodiscard]] virtual bool frames_vary() const { return is_exact(); }
};

/// "lossless", "fp8", "int8", "int4", "topk" (8 of every 256 values), "topk-N" (N of them) or
/// "prism-E" (each value within E), for the CPU or the calling thread's current GPU.
TARE_API std::shared_ptr<Codec> make_codec(std::string_view name, Device device = Device::kCpu);

}  // namespace tare::comm
