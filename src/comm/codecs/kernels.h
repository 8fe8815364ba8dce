// What collectives need of the device on which their tensors lie.
#pragma once

#include <memory>
#include <span>

#include "comm/codecs/codes.h"
#include "core/buffer.h"
#include "tare/codec.h"

namespace tare::comm {

/// On a GPU, calls are queued on the stream that was entered last. codes.h describes the frames.
class Kernels {
 public:
  virtual ~Kernels() = default;

  virtual void enter(CUstream_st* stream) = 0;
  virtual void synchronize() = 0;
  /// In the host's memory if `on_host`, and then fit for fast copies.
  virtual Buffer allocate(int64_t bytes, bool on_host) = 0;
  /// Either side may be on the host.
  virtual void copy(void* to, const void* from, int64_t bytes) = 0;

  /// out = scale * (terms[0] + terms[1] + ...), in F32. Types may differ, and `out` may be a term.
  virtual void sum(std::span<const Values> terms, float scale, const Values& out) = 0;
  /// wanted[i] = finite_error(wanted[i], got[i])
  virtual void keep_error(float* wanted, const float* got, int64_t count) = 0;

  virtual void quantise(Quantiser quantiser, const Values& values, std::byte* frame) = 0;
  virtual void dequantise(Quantiser quantiser, const std::byte* frame, const Values& values) = 0;

  virtual void sparsify(int kept, const Values& values, std::byte* frame) = 0;
  virtual void densify(int kept, const std::byte* frame, const Values& values) = 0;

  /// Returns the number of patches needed, or any number above `room` if that is too few.
  virtual int64_t pack(const Values& values, std::byte* frame, int64_t room) = 0;
  virtual void unpack(const std::byte* frame, int64_t patches, const Values& values) = 0;
};

std::shared_ptr<Kernels> open_cpu_kernels();
std::shared_ptr<Kernels> open_cuda_kernels();
std::shared_ptr<Kernels> open_kernels(Device device);

/// A built-in codec that runs on these kernels.
std::shared_ptr<Codec> make_codec(std::string_view name, std::shared_ptr<Kernels> kernels);

/// Memory that grows on demand, and then loses what it held.
class Workspace {
 public:
  explicit Workspace(bool on_host = false) : on_host_(on_host) {}

  std::byte* reserve(Kernels& kernels, int64_t bytes) {
    if (buffer_.bytes() < bytes) {
      kernels.synchronize();
      buffer_ = {};
      buffer_ = kernels.allocate(round_up(bytes + bytes / 8, 4096), on_host_);
    }
    return buffer_.as();
  }

  Values reserve(Kernels& kernels, DType dtype, int64_t count) {
    return {reserve(kernels, count * bits_of(dtype) / 8), dtype, count};
  }

 private:
  bool on_host_;
  Buffer buffer_;
};

}  // namespace tare::comm
