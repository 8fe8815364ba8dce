// Packed matrices on their own, for programs that are not language models.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

#include "tare/device.h"
#include "tare/dtype.h"
#include "tare/error.h"

namespace tare {

/// A matrix on a device, in the smallest layout that keeps every bit. Copies share it. Any thread
/// may call any method, and all spans are of host memory.
class TARE_API Matrix {
 public:
  [[nodiscard]] int rows() const;
  [[nodiscard]] int columns() const;
  [[nodiscard]] std::string_view format() const;  ///< "dense", "lossless-3" or "lossless-4".
  [[nodiscard]] std::int64_t bytes() const;       ///< As held: metadata and padding included.

  /// out [batch, rows] = x [batch, columns] * transposed matrix. A GPU first rounds x to the
  /// matrix's type. A row's result does not depend on the other rows, or on the layout.
  void multiply(std::span<const float> x, std::span<float> out) const;
  /// Gives back the very bytes that were packed.
  void unpack(std::span<std::byte> into) const;

 private:
  friend class Packer;
  struct State;
  explicit Matrix(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

/// Packs matrices onto one device. They share its threads, and may outlive the packer.
class TARE_API Packer {
 public:
  explicit Packer(const DeviceOptions& options = {});

  /// `data` is [rows, columns] of BF16, F16 or F32.
  [[nodiscard]] Matrix pack(std::span<const std::byte> data, DType dtype, int rows,
                            int columns) const;

 private:
  friend class Matrix;
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace tare
