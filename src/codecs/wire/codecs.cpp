// The built-in codecs: their names, sizes and checks. The work is their kernels'.
#include <charconv>
#include <string>
#include <utility>

#include "codecs/array/stored_arrays.h"
#include "codecs/array/writer.h"
#include "codecs/wire/kernels.h"
#include "core/error.h"

namespace tare::comm {
namespace {

class BuiltInCodec : public Codec {
 public:
  BuiltInCodec(std::string_view name, std::shared_ptr<dev::Device> device)
      : name_(name), device_(std::move(device)) {}

  [[nodiscard]] std::string_view name() const final { return name_; }
  [[nodiscard]] bool takes(DType dtype) const override { return is_computable(dtype); }

 protected:
  /// The kernels, once the call is known to be within the frame, which needs `least_bytes`.
  dev::Device& enter(const Values& values, std::span<const std::byte> frame, int64_t least_bytes,
                     CUstream_st* stream) {
    if (!takes(values.dtype)) fail("the codec {} does not take {}", name_, name_of(values.dtype));
    if (values.count < 0 || values.count > kMaxFrameValues) {
      fail("a frame holds 0 to {} values, not {}", kMaxFrameValues, values.count);
    }
    if (std::ssize(frame) < least_bytes) {
      fail("{} values in {} need a frame of {} bytes, not {}", values.count, name_, least_bytes,
           frame.size());
    }
    if (reinterpret_cast<uintptr_t>(frame.data()) % 16 != 0) {
      fail("a frame must begin at a multiple of 16 bytes");
    }
    device_->borrow({.stream = stream});
    return *device_;
  }

 private:
  std::string name_;
  std::shared_ptr<dev::Device> device_;
};

class ScaledCodec final : public BuiltInCodec {
 public:
  ScaledCodec(std::string_view name, std::shared_ptr<dev::Device> device, Quantiser quantiser)
      : BuiltInCodec(name, std::move(device)), quantiser_(quantiser) {}

  [[nodiscard]] int64_t capacity(DType /*dtype*/, int64_t count) const override {
    return with_levels(quantiser_,
                       [&]<class Levels>(Levels) { return Scaling<Levels>::frame_bytes(count); });
  }

  std::optional<int64_t> encode(const Values& values, std::span<std::byte> frame,
                                CUstream_st* stream) override {
    const int64_t bytes = capacity(values.dtype, values.count);
    kernels::quantise_frame(enter(values, frame, bytes, stream), quantiser_, values, frame.data());
    return bytes;
  }

  void decode(std::span<const std::byte> frame, const Values& values,
              CUstream_st* stream) override {
    kernels::dequantise_frame(enter(values, frame, capacity(values.dtype, values.count), stream),
                              quantiser_, frame.data(), values);
  }

 private:
  Quantiser quantiser_;
};

class TopKCodec final : public BuiltInCodec {
 public:
  TopKCodec(std::string_view name, std::shared_ptr<dev::Device> device, int kept)
      : BuiltInCodec(name, std::move(device)), kept_(kept) {}

  [[nodiscard]] int64_t capacity(DType /*dtype*/, int64_t count) const override {
    return ceil_div(count, kSparseGroup) * kept_ * 4;
  }

  std::optional<int64_t> encode(const Values& values, std::span<std::byte> frame,
                                CUstream_st* stream) override {
    const int64_t bytes = capacity(values.dtype, values.count);
    kernels::sparsify(enter(values, frame, bytes, stream), kept_, values, frame.data());
    return bytes;
  }

  void decode(std::span<const std::byte> frame, const Values& values,
              CUstream_st* stream) override {
    kernels::densify(enter(values, frame, capacity(values.dtype, values.count), stream), kept_,
                     frame.data(), values);
  }

 private:
  int kept_;
};

class LosslessCodec final : public BuiltInCodec {
 public:
  using BuiltInCodec::BuiltInCodec;

  [[nodiscard]] bool is_exact() const override { return true; }

  /// F16 has too few exponent bits to save any.
  [[nodiscard]] bool takes(DType dtype) const override {
    return dtype == DType::kBF16 || dtype == DType::kF32;
  }

  [[nodiscard]] int64_t capacity(DType dtype, int64_t count) const override {
    constexpr int kValuesForAPatch = 64;
    return ExactPlanes(dtype, count).patches + ceil_div(count, kValuesForAPatch) * 4;
  }

  std::optional<int64_t> encode(const Values& values, std::span<std::byte> frame,
                                CUstream_st* stream) override {
    const int64_t fixed = ExactPlanes(values.dtype, values.count).patches;
    const int64_t room = (std::ssize(frame) - fixed) / 4;
    const int64_t patches =
        kernels::pack_frame(enter(values, frame, fixed, stream), values, frame.data(), room);
    if (patches > room) return std::nullopt;
    return fixed + 4 * patches;
  }

  void decode(std::span<const std::byte> frame, const Values& values,
              CUstream_st* stream) override {
    const int64_t fixed = ExactPlanes(values.dtype, values.count).patches;
    kernels::unpack_frame(enter(values, frame, fixed, stream), frame.data(),
                          (std::ssize(frame) - fixed) / 4, values);
  }
};

/// A frame is a stored array of one axis.
class BoundedCodec final : public BuiltInCodec {
 public:
  BoundedCodec(std::string_view name, std::shared_ptr<dev::Device> device, double bound)
      : BuiltInCodec(name, std::move(device)), bound_(bound) {}

  [[nodiscard]] bool frames_vary() const override { return true; }
  [[nodiscard]] bool takes(DType dtype) const override { return dtype == DType::kF32; }

  /// A byte a value, and the array's index.
  [[nodiscard]] int64_t capacity(DType /*dtype*/, int64_t count) const override {
    return count + 256;
  }

  std::optional<int64_t> encode(const Values& values, std::span<std::byte> frame,
                                CUstream_st* stream) override {
    dev::Device& device = enter(values, frame, 0, stream);
    array::Workers workers(device);
    const std::vector<std::byte> stored = array::compress(workers, view_of(values), {{bound_}});
    if (stored.size() > frame.size()) return std::nullopt;
    device.upload(frame.data(), stored);
    return std::ssize(stored);
  }

  void decode(std::span<const std::byte> frame, const Values& values,
              CUstream_st* stream) override {
    dev::Device& device = enter(values, frame, 0, stream);
    std::vector<std::byte> bytes(frame.size());
    device.download(bytes, frame.data());
    array::StoredArrays stored(bytes);
    const array::Entry& entry = stored.entries()[0];
    if (entry.array.dtype != values.dtype || entry.array.shape.volume() != values.count ||
        entry.array.rank != 1) {
      fail("a frame of {} does not hold {} values of F32", name(), values.count);
    }
    array::Workers workers(device);
    stored.read(workers, entry, entry.rungs - 1, {}, array::field_of(view_of(values)));
  }

 private:
  static array::View view_of(const Values& values) {
    return {values.data, values.dtype, {values.count}};
  }

  double bound_;
};

double bound_in(std::string_view name) {
  double bound = 0;
  const char* end = name.data() + name.size();
  if (std::from_chars(name.data() + name.find('-') + 1, end, bound).ptr != end || !(bound > 0) ||
      std::isinf(bound)) {
    fail("in the codec '{}', expected the largest error after the hyphen, as in prism-1e-3", name);
  }
  return bound;
}

int kept_by(std::string_view name) {
  constexpr int kMostKept = kSparseGroup / 2;
  if (name == "topk") return 8;
  int kept = 0;
  const char* end = name.data() + name.size();
  if (std::from_chars(name.data() + name.find('-') + 1, end, kept).ptr != end || kept < 1 ||
      kept > kMostKept) {
    fail("in the codec '{}', expected 1 to {} after the hyphen: the values kept of every {}", name,
         kMostKept, kSparseGroup);
  }
  return kept;
}

}  // namespace

std::shared_ptr<dev::Device> open_device(Device kind) {
  if (kind == Device::kAuto) fail("a codec needs the device of its memory, not auto");
  return dev::open_borrowing(kind);
}

std::shared_ptr<Codec> make_codec(std::string_view name, std::shared_ptr<dev::Device> device) {
  if (name == "lossless") return std::make_shared<LosslessCodec>(name, std::move(device));
  if (name == "topk" || name.starts_with("topk-")) {
    return std::make_shared<TopKCodec>(name, std::move(device), kept_by(name));
  }
  if (name == "prism" || name.starts_with("prism-")) {
    return std::make_shared<BoundedCodec>(name, std::move(device), bound_in(name));
  }
  for (const auto& [known, quantiser] : {std::pair{"fp8", Quantiser::kFp8},
                                         {"int8", Quantiser::kInt8},
                                         {"int4", Quantiser::kInt4}}) {
    if (name == known) return std::make_shared<ScaledCodec>(name, std::move(device), quantiser);
  }
  fail("no codec is called '{}'; there are lossless, fp8, int8, int4, topk, topk-N and prism-E",
       name);
}

std::shared_ptr<Codec> make_codec(std::string_view name, Device device) {
  return make_codec(name, open_device(device));
}

}  // namespace tare::comm
