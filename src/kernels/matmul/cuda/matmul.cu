// Matrices on a GPU: the launches of each variant.
#include "kernels/matmul/bf16_rows.h"
#include "kernels/matmul/cuda/finish.h"
#include "kernels/matmul/cuda/narrow.cuh"
#include "kernels/matmul/cuda/reorder.cuh"
#include "kernels/matmul/cuda/unpack.cuh"
#include "kernels/matmul/cuda/untransposed.cuh"
#include "kernels/matmul/cuda/wide.cuh"
#include "kernels/matmul/matmul.h"
#include "layouts/encodings.h"
#include "layouts/lossless/cuda.cuh"
#include "registry/cuda.cuh"
#include "tare/error.h"

namespace tare::cuda {
namespace {

static_assert(kRowAlignment % kTileColumns == 0 && kExpertRowMultiple % kTileRows == 0);

/// A slab is the rows of a matrix that go to cuBLASLt at once.
int slab_rows(TileShape shape) {
  constexpr int64_t kMostElements = 64 << 20;
  constexpr int kMultiple = 256;
  const auto most =
      static_cast<int>(std::clamp<int64_t>(kMostElements / shape.stride(), kMultiple, 16384));
  return round_up(ceil_div(shape.rows, ceil_div(shape.rows, most)), kMultiple);
}

template <class Format>
class Matrix final : public PackedMatrix {
 public:
  Matrix(dev::Cuda& device, Format format)
      : device_(device),
        format_(std::move(format)),
        shape_(format_.view().shape),
        variants_(device.gpu, device.features, device.blas.has_value(), shape_, kLimits) {}

  [[nodiscard]] Info info() const override {
    return {layout_name(format_), kDTypeOf<Element>, shape_.rows, shape_.columns, format_.bytes()};
  }

  void run(const MatmulArguments& call) const override { run_chosen(call, nullptr); }

  [[nodiscard]] bool run_before(const MatmulArguments& call,
                                const NormRopeCall& norm) const override {
    return run_chosen(call, &norm);
  }

  void multiply_untransposed(const Rows& x, const Rows& out) const override {
    if constexpr (kKeepsBf16<Format>) {
      launch(device_.gpu, cuda::multiply_untransposed<Format>,
             dim3(shape_.across(), ceil_div(x.count, kUntransposedRows)),
             kUntransposedWarps * kWarp, kUntransposedSharedBytes<Format>, format_.view(), x, out);
    } else {
      PackedMatrix::multiply_untransposed(x, out);
    }
  }

  [[nodiscard]] std::span<const std::string_view> variants() const override {
    return variants_.names();
  }

  [[nodiscard]] std::vector<std::function<void()>> library_products(
      const Rows& x, const Rows& out) const override {
    if constexpr (kIsDense) {
      if (device_.blas) return device_.blas->algorithms({format_.rows(), x, out}, 8);
    }
    return {};
  }

  void gather(const int32_t* rows, const Rows& out) const override {
    launch(device_.gpu, cuda::gather<Format>,
           dim3(out.count, ceil_div(shape_.across(), kUnpackWarps)), kUnpackWarps * kWarp,
           kUnpackWarps * Format::Reader::kSharedBytes, format_.view(), rows, out);
  }

  void unpack(std::span<std::byte> into) const override {
    const Rows all{into.data(), kDTypeOf<Element>, shape_.rows, shape_.columns, shape_.columns};
    for_each_slab([&](int first, const Rows& slab) {
      device_.gpu.copy_rows(all.slice(first, slab.count), slab);
    });
    device_.gpu.synchronize();
  }

  void unpack_rows(int first, const Rows& out) const override {
    const int tiles = ceil_div(out.count, kTileRows) * shape_.across();
    launch(device_.gpu, cuda::unpack<Format>, ceil_div(tiles, kUnpackWarps), kUnpackWarps * kWarp,
           kUnpackWarps * Format::Reader::kSharedBytes, format_.view(), first / kTileRows, out);
  }

 private:
  using Element = typename Format::Element;
  static constexpr bool kIsDense = std::is_same_v<Format, DenseTiles<Element>>;
  static constexpr FormatLimits kLimits{.element_bytes = sizeof(Element),
                                        .reader_bytes = Format::Reader::kSharedBytes,
                                        .most_rows = sizeof(Element) == 4 ? 8
                                                     : kIsScaled<Format>  ? 64
                                                                          : 128,
                                        .unpacks_exactly = !kIsScaled<Format>};

  using Kernel = void (*)(typename Format::View, MatmulArguments, Tiling, Grouping);

  template <int MostRows = kLimits.most_rows>
  static Kernel kernel_of(const Variant& variant) {
    if constexpr (MostRows > kBatchRows) {
      if (variant.rows < MostRows) return kernel_of<MostRows / 2>(variant);
    }
    if constexpr (MostRows <= 2 * kBatchRows) {
      return multiply_narrow<Format, MostRows>;
    } else if constexpr (MostRows > 64) {
      return multiply_wide<Format, MostRows, true>;
    } else {
      return variant.kernel == Variant::Kernel::kWgmma ? multiply_wide<Format, MostRows, true>
                                                       : multiply_wide<Format, MostRows, false>;
    }
  }

  /// Returns whether it has done `next_norm` too.
  bool run_chosen(MatmulArguments call, const NormRopeCall* next_norm) const {
    const MatmulLaunch chosen = variants_.choose(call);
    const int32_t* order = nullptr;
    if constexpr (requires { format_.order(); }) order = format_.order();
    if (order != nullptr || (call.norm.weights != nullptr && !chosen.normalises)) {
      call = with_prepared_rows<Element>(device_, call, order);
    }
    if (chosen.variant.kernel == Variant::Kernel::kCublasLt) {
      multiply_unpacked(call);
    } else if (chosen.variant.splits) {
      Rows parts{nullptr, DType::kF32, chosen.tiling.segments * call.x.count, shape_.rows,
                 shape_.padded_rows()};
      parts.data = device_.floats.reserve<std::byte>(device_.gpu, parts.bytes());
      multiply_fused(chosen, {.x = call.x, .out = parts});
      finish_parts(
          device_.gpu, call,
          {parts.slice(0, call.x.count), chosen.tiling.segments, call.x.count * parts.stride},
          next_norm);
      return true;
    } else {
      multiply_fused(chosen, call);
    }
    return false;
  }

  void multiply_fused(const MatmulLaunch& chosen, const MatmulArguments& call) const {
    const auto& [variant, tiling, warps, shared_bytes, normalises] = chosen;
    const Grouping grouping = call.routing.is_set()
                                  ? group_by_expert(device_, call, variant.rows)
                                  : Grouping{ceil_div(call.x.count, variant.rows)};
    const int blocks =
        ceil_div(strips_each(shape_, call.routing), tiling.strips) * grouping.most_work_tiles;
    launch(device_.gpu, kernel_of(variant), dim3(blocks, variant.splits ? tiling.segments : 1),
           warps * kWarp, shared_bytes, format_.view(), call, tiling, grouping);
  }

  /// Calls use(first row, dense rows). Every format is cut alike, so that all give the same bits.
  template <class Use>
  void for_each_slab(const Use& use) const {
    const int step = slab_rows(shape_);
    for (int first = 0; first < shape_.rows; first += step) {
      const int count = std::min(step, shape_.rows - first);
      if constexpr (kIsDense) {
        use(first, format_.rows().slice(first, count));
      } else {
        const Rows slab{device_.unpacked.reserve<Element>(device_.gpu, step * shape_.stride()),
                        kDTypeOf<Element>, count, shape_.columns, shape_.stride()};
        unpack_rows(first, slab);
        use(first, slab);
      }
    }
  }

  void multiply_unpacked(const MatmulArguments& call) const {
    const bool library_finishes =
        call.bias == nullptr && call.addend.data == nullptr && call.bf16_bias == nullptr &&
        call.gate == Activation::kNone && call.scale == 1 && call.activation == Activation::kNone &&
        call.heads.count == 0 && call.out.dtype == DType::kF32 &&
        (call.residual.data == nullptr || call.residual.stride == call.out.stride);
    for_each_slab([&](int first, const Rows& slab) {
      Gemm gemm{slab, call.x};
      if (library_finishes) {
        gemm.out = call.out.slice_columns(first, slab.count);
        gemm.addend = call.residual.slice_columns(first, slab.count);
      } else {
        const int64_t stride = round_up(slab.count, kRowAlignment);
        gemm.out = {device_.floats.reserve<float>(device_.gpu, call.x.count * stride), DType::kF32,
                    call.x.count, slab.count, stride};
      }
      device_.blas->algorithms(gemm, 1)[0]();
      if (!library_finishes) finish_products(device_.gpu, call, gemm.out, first);
    });
  }

  dev::Cuda& device_;
  Format format_;
  TileShape shape_;
  Variants variants_;
};

struct Holder {
  dev::Cuda& device;
  std::unique_ptr<PackedMatrix>& matrix;

  template <class Format>
  void operator()(Format format) const {
    matrix = std::make_unique<Matrix<Format>>(device, std::move(format));
  }
};

}  // namespace

std::unique_ptr<PackedMatrix> pack(dev::Cuda& device, const TensorSource& source, Weights weights) {
  require_matrix(source);
  std::unique_ptr<PackedMatrix> matrix;
#define TARE_TRY(folder) \
  if (!matrix) pack_##folder(device, source, weights, Holder{device, matrix});
  TARE_EACH_LAYOUT(TARE_TRY)
  if (!matrix) throw Error("no layout holds " + source.name);
  return matrix;
}

std::unique_ptr<PackedMatrix> pack_bf16(dev::Cuda& device, const Rows& weights) {
  std::unique_ptr<PackedMatrix> matrix;
  hold_smallest(device.gpu, DenseTiles<BFloat16>(device.gpu, weights), Holder{device, matrix});
  return matrix;
}

// With no cuBLASLt and no split columns, these need no scratch memory, and so serve any stream.

void multiply_bf16(dev::Cuda& /*device*/, const PackedMatrix& matrix, const Rows& x,
                   const BFloat16* bias, const Rows& out) {
  matrix.run({.x = x, .out = out, .bf16_bias = bias});
}

void multiply_untransposed_bf16(dev::Cuda& /*device*/, const PackedMatrix& matrix, const Rows& x,
                                const Rows& out) {
  matrix.multiply_untransposed(x, out);
}

void gather_bf16(dev::Cuda& /*device*/, const PackedMatrix& matrix, const int32_t* ids,
                 const Rows& out) {
  matrix.gather(ids, out);
}

}  // namespace tare::cuda
