// Matrices in the layouts that kernels read, and their products.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "core/tensor_source.h"
#include "kernels/matmul/call.h"

namespace tare {

/// A matrix in one format on one device. It must not outlive the device that packed it.
class PackedMatrix {
 public:
  struct Info {
    std::string_view format;  ///< Such as "dense", "lossless-3", "sparse" or "int4".
    DType dtype;
    int rows;
    int columns;
    int64_t bytes;  ///< As held: metadata and padding included.
  };

  virtual ~PackedMatrix() = default;

  [[nodiscard]] virtual Info info() const = 0;
  void multiply(const MatmulCall& call) const { run(arguments_of(call)); }
  /// The same, for those who tune, check or split a matmul.
  virtual void run(const MatmulArguments& call) const = 0;
  /// The same, before a plain norm of the result's rows. Returns whether it has done that too.
  [[nodiscard]] virtual bool run_before(const MatmulArguments& call,
                                        const NormRopeCall& /*norm*/) const {
    run(call);
    return false;
  }
  /// out = x * W, where a matmul gives x * W^T. Only dense and lossless BF16 matrices can. The rows
  /// are BF16 on a GPU. On the CPU they are F32, and those of `out` have room for a multiple of 32.
  virtual void multiply_untransposed(const Rows& /*x*/, const Rows& /*out*/) const {
    throw std::logic_error("this layout has no untransposed product");
  }
  /// The names of the ways in which `multiply` can work, the plainest first. All but
  /// kLibraryVariant give the same bits for any call.
  [[nodiscard]] virtual std::span<const std::string_view> variants() const = 0;
  /// Row i of `out`, which is F32 or on a GPU the matrix's type, becomes row `rows[i]` of it.
  virtual void gather(const int32_t* rows, const Rows& out) const = 0;
  /// The device's own library's ways to compute out = x * W^T, as peers for benchmarks.
  [[nodiscard]] virtual std::vector<std::function<void()>> library_products(
      const Rows& /*x*/, const Rows& /*out*/) const {
    return {};
  }
  /// Gives back, in host memory, the very bytes that were packed. Encoded weights come in
  /// Info::dtype, and in the order of their codes.
  virtual void unpack(std::span<std::byte> into) const = 0;
  /// The same in the device's memory, from a row that is a multiple of 32. A GPU writes whole
  /// tiles.
  virtual void unpack_rows(int first, const Rows& out) const = 0;
};

/// Reads an F32, F16 or BF16 matrix into the best layout that `weights` allows, or an encoded one
/// into its own.
TARE_KERNEL(std::unique_ptr<PackedMatrix>, pack, const TensorSource& source, Weights weights);

/// About how many bytes `pack` will take, known without reading the matrix.
int64_t estimate_bytes(const dev::Device& device, const TensorSource& source, Weights weights);

/// A matrix whose bytes nobody will ask back, so that the sparse layout may hold it.
inline TensorSource for_products(TensorSource source) {
  source.zeros_are_alike = true;
  return source;
}

}  // namespace tare
