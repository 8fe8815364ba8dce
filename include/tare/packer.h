// The tensors that a backward pass needs, held in fewer bytes.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "tare/codec.h"
#include "tare/error.h"

namespace tare::train {

/// Values in a codec's frames. Only a Packer of the same device reads them.
class TARE_API PackedValues {
 public:
  [[nodiscard]] std::int64_t bytes() const;

 private:
  friend class Packer;

  struct Frame {
    std::shared_ptr<void> memory;
    std::int64_t bytes = 0;
    bool is_coded = false;  ///< Or else the codec would not have made it smaller.
  };

  std::string codec_;
  DType dtype_ = DType::kF32;
  std::int64_t count_ = 0;
  std::vector<Frame> frames_;
};

/// Runs the codecs of the collectives on another framework's threads or stream. Any thread may
/// call it.
class TARE_API Packer {
 public:
  /// Gives memory on the device, aligned to 64 bytes and fit for use on the executor's stream.
  using Allocate = std::function<std::shared_ptr<void>(std::int64_t bytes)>;

  /// For the CPU, which needs no `allocate`, or for the calling thread's current GPU.
  explicit Packer(Device device, Allocate allocate = {});
  ~Packer();

  /// Takes F32, BF16 or F16, and first rounds them to `held_as`. On a GPU, "lossless" waits for the
  /// stream, to learn each frame's length.
  PackedValues pack(const comm::Values& values, std::string_view codec, DType held_as,
                    const Executor& executor);
  /// `out` has as many values as were packed.
  void unpack(const PackedValues& packed, const comm::Values& out, const Executor& executor);

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace tare::train
