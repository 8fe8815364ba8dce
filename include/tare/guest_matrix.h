// Packed BF16 matrices inside another framework, on its memory, its threads and its CUDA streams.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>

#include "tare/device.h"
#include "tare/error.h"

namespace tare {

/// `count` rows of BF16 values, which begin `stride` values apart.
struct Bf16Rows {
  void* data = nullptr;
  int count = 0;
  std::int64_t stride = 0;
};

/// A matrix in the smallest layout that keeps every bit. Any thread may call any method, and all
/// pointers are to the memory of its device. On a GPU a method only launches one kernel, so it may
/// be captured in a CUDA graph, and run on several streams at once.
class TARE_API GuestMatrix {
 public:
  /// Gives memory on the device, aligned to 64 bytes and fit for use on the executor's stream.
  using Allocate = std::function<std::shared_ptr<void>(std::int64_t bytes)>;

  /// Packs, and waits until that is done. For a GPU, `weights` may also be in host memory. No later
  /// call uses `allocate`.
  GuestMatrix(Device device, const Bf16Rows& weights, int columns, const Allocate& allocate,
              const Executor& executor);
  ~GuestMatrix();

  [[nodiscard]] int rows() const;
  [[nodiscard]] int columns() const;
  [[nodiscard]] std::string_view format() const;  ///< "dense", "lossless-3" or "lossless-4".
  [[nodiscard]] std::int64_t bytes() const;       ///< As held: metadata and padding included.
  /// The sides, rounded up to whole tiles on a GPU.
  [[nodiscard]] int padded_rows() const;
  [[nodiscard]] int padded_columns() const;

  /// out = x * transposed matrix + bias, added up in F32. `bias` is BF16, or null. Rows of `x` have
  /// zeros up to padded_columns(), and on a GPU begin at multiples of 16 bytes.
  void multiply(const Bf16Rows& x, const void* bias, const Bf16Rows& out,
                const Executor& executor) const;
  /// out = x * matrix, added up in F32, as a backward pass needs. Nothing is padded or aligned. A
  /// GPU reads the matrix again for every 16 rows of `x`.
  void multiply_untransposed(const Bf16Rows& x, const Bf16Rows& out,
                             const Executor& executor) const;
  /// Row i of `out` becomes row `ids[i]`. Only the CPU checks that there is such a row.
  void gather(const std::int32_t* ids, const Bf16Rows& out, const Executor& executor) const;
  /// Gives back the very bits of the rows from `first` on, padding included. `first` is a multiple
  /// of 32, and so is the number of rows unless they end at padded_rows(). Aligned as `x` is.
  void unpack(int first, const Bf16Rows& out, const Executor& executor) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tare
