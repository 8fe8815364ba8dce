// Matrices on a GPU: which kernel runs when, and the table of formats.
#include "formats/binary/octets.cuh"
#include "formats/encodings.h"
#include "formats/integer/octets.cuh"
#include "formats/lossless/tiles.cuh"
#include "formats/sparse/tiles.cuh"
#include "kernels/cuda/finish.h"
#include "kernels/cuda/kernels.h"
#include "kernels/cuda/matmul.cuh"
#include "kernels/cuda/reorder.cuh"
#include "kernels/cuda/unpack.cuh"

namespace tare::cuda {
namespace {

static_assert(kRowAlignment % kTileColumns == 0 && kExpertRowMultiple % kTileRows == 0);

/// Eight warps a strip, or sixteen if strips are too few to fill the device, as long as each warp
/// has about two tiles. This fixes the order of the sums, so it depends on only the shape and the
/// device.
int warps_for(TileShape shape, const Gpu& gpu) {
  const int most = shape.strips() <= gpu.multiprocessors ? kMaxMatmulWarps : kMaxMatmulWarps / 2;
  return std::min(most, ceil_div(shape.across(), 2));
}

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
  Matrix(Context& context, Format format)
      : context_(context),
        format_(std::move(format)),
        shape_(format_.view().shape),
        warps_(warps_for(shape_, context.gpu)) {
    offer<1, 1>("32x8");
    offer<1, 2>("32x16");
    if constexpr (sizeof(Element) == 2) offer<1, 4>("32x32");
    if constexpr (kIsExactBf16) {
      offer<2, 4>("64x32");
      offer<2, 8>("64x64");
    }
  }

  [[nodiscard]] Info info() const override {
    return {Format::kName, kDTypeOf<Element>, shape_.rows, shape_.columns, format_.bytes()};
  }

  void multiply(const MatmulCall& given) const override {
    const MatmulCall call = in_order_of(context_, format_, given);
    if (const Routing& routing = call.routing; routing.is_set()) {
      // cuBLASLt would need each expert's number of rows on the host, so prompts stay here too.
      const int usual_rows =
          std::min(routing.choices.count, ceil_div(routing.pairs(), routing.experts.count));
      return (this->*variant_for(call, usual_rows).multiply)(call);
    }
    const int prompts = context_.blas ? call.prompt_rows : 0;
    const int others = call.x.count - prompts;
    if (others > 0) (this->*variant_for(call, others).multiply)(rows_of(call, 0, others));
    if (prompts > 0) multiply_unpacked(rows_of(call, others, prompts));
  }

  [[nodiscard]] std::span<const std::string_view> variants() const override { return names_; }

  [[nodiscard]] std::vector<std::function<void()>> library_products(
      const Rows& x, const Rows& out) const override {
    if constexpr (kIsDense) {
      if (context_.blas) return context_.blas->algorithms({format_.rows(), x, out}, 8);
    }
    return {};
  }

  void gather(const int32_t* rows, const Rows& out) const override {
    launch(context_.gpu, cuda::gather<Format>,
           dim3(out.count, ceil_div(shape_.across(), kUnpackWarps)), kUnpackWarps * kWarp,
           kUnpackWarps * Format::Reader::kSharedBytes, format_.view(), rows, out);
  }

  void unpack(std::span<std::byte> into) const override {
    const Rows all{into.data(), kDTypeOf<Element>, shape_.rows, shape_.columns, shape_.columns};
    for_each_slab([&](int first, const Rows& slab) {
      context_.gpu.copy_rows(all.slice(first, slab.count), slab);
    });
    context_.gpu.synchronize();
  }

  void unpack_rows(int first, const Rows& out) const override {
    const int tiles = ceil_div(out.count, kTileRows) * shape_.across();
    launch(context_.gpu, cuda::unpack<Format>, ceil_div(tiles, kUnpackWarps), kUnpackWarps * kWarp,
           kUnpackWarps * Format::Reader::kSharedBytes, format_.view(), first / kTileRows, out);
  }

 private:
  using Element = typename Format::Element;
  static constexpr bool kIsDense = std::is_same_v<Format, DenseTiles<Element>>;
  static constexpr bool kIsExactBf16 =
      std::is_same_v<Element, BFloat16> && (kIsDense || Format::kName.starts_with("lossless"));

  struct Variant {
    int strips;
    int rows;
    void (Matrix::*multiply)(const MatmulCall&) const;
  };

  /// Adds a variant, if this matrix's warps fit its block.
  template <int Strips, int Batches>
  void offer(std::string_view name) {
    using Offered = Block<Format, Strips, Batches>;
    if (warps_ > Offered::kMostWarps || warps_ * Offered::kWarpBytes > context_.gpu.shared_bytes) {
      return;
    }
    variants_.push_back({Strips, Offered::kRows, &Matrix::multiply_in<Offered>});
    names_.push_back(name);
  }

  /// Unless it is told, the largest block that the rows half fill, and that leaves two blocks for
  /// each multiprocessor if it has two strips.
  [[nodiscard]] const Variant& variant_for(const MatmulCall& call, int rows) const {
    if (call.norm.weights != nullptr) return variants_[0];
    if (call.variant >= 0) return variants_[call.variant];
    const bool is_tall = shape_.strips() >= 4 * context_.gpu.multiprocessors;
    return *std::find_if(variants_.rbegin(), variants_.rend() - 1, [&](const Variant& variant) {
      return 2 * rows > variant.rows && (variant.strips == 1 || is_tall);
    });
  }

  template <class Block>
  void multiply_in(const MatmulCall& call) const {
    const int64_t normalised =
        call.norm.weights != nullptr ? std::min(call.x.count, Block::kRows) * shape_.stride() : 0;
    const Grouping grouping = call.routing.is_set()
                                  ? group_by_expert(context_, call, Block::kRows)
                                  : Grouping{ceil_div(call.x.count, Block::kRows)};
    launch(context_.gpu, cuda::multiply<Block>,
           ceil_div(strips_each(shape_, call.routing), Block::kStrips) * grouping.most_shares,
           warps_ * kWarp,
           static_cast<int>(warps_ * Block::kWarpBytes + normalised * sizeof(Element)),
           format_.view(), call, grouping);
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
        const Rows slab{context_.unpacked.reserve<Element>(context_.gpu, step * shape_.stride()),
                        kDTypeOf<Element>, count, shape_.columns, shape_.stride()};
        unpack_rows(first, slab);
        use(first, slab);
      }
    }
  }

  void multiply_unpacked(const MatmulCall& call) const {
    const bool library_finishes =
        call.bias == nullptr && call.bf16_bias == nullptr && call.gate == Activation::kNone &&
        call.scale == 1 && call.activation == Activation::kNone && call.heads.count == 0 &&
        call.out.dtype == DType::kF32 &&
        (call.residual.data == nullptr || call.residual.stride == call.out.stride);
    for_each_slab([&](int first, const Rows& slab) {
      Gemm gemm{slab, call.x};
      if (library_finishes) {
        gemm.out = call.out.slice_columns(first, slab.count);
        gemm.addend = call.residual.slice_columns(first, slab.count);
      } else {
        const int64_t stride = round_up(slab.count, kRowAlignment);
        gemm.out = {context_.floats.reserve<float>(context_.gpu, call.x.count * stride),
                    DType::kF32, call.x.count, slab.count, stride};
      }
      context_.blas->algorithms(gemm, 1)[0]();
      if (!library_finishes) finish_products(context_.gpu, call, gemm.out, first);
    });
  }

  Context& context_;
  Format format_;
  TileShape shape_;
  int warps_;
  std::vector<Variant> variants_;  ///< The smallest first.
  std::vector<std::string_view> names_;
};

template <class Format>
std::unique_ptr<PackedMatrix> hold(Context& context, Format format) {
  return std::make_unique<Matrix<Format>>(context, std::move(format));
}

std::unique_ptr<PackedMatrix> hold_smallest(Context& context, DenseTiles<BFloat16> dense) {
  auto packed = pack_lossless(context.gpu, dense);
  if (auto* three = std::get_if<LosslessTiles<3>>(&packed)) return hold(context, std::move(*three));
  if (auto* four = std::get_if<LosslessTiles<4>>(&packed)) return hold(context, std::move(*four));
  return hold(context, std::move(dense));
}

}  // namespace

std::unique_ptr<PackedMatrix> pack(Context& context, const TensorSource& source, Weights weights) {
  if (source.encoding.is_scaled()) {
    return with_scaled_tiles(source, [&]<class Format>(std::type_identity<Format>) {
      return hold(context, Format(context.gpu, context.uploader, source));
    });
  }
  if (!source.encoding.is_plain()) {
    return with_code(source.encoding.kind, [&]<class Code>(Code) {
      return hold(context, GroupTiles<Code>(context.gpu, context.uploader, source));
    });
  }
  return with_type(source.dtype, [&]<class T>(T) {
    DenseTiles<T> dense(context.gpu, context.uploader, source);
    if constexpr (sizeof(T) == 2) {
      if (weights == Weights::kLossless && looks_pruned(source, SparseTiles<T>::kLeastZeros)) {
        return hold(context, SparseTiles<T>(context.gpu, dense));
      }
    }
    if constexpr (std::is_same_v<T, BFloat16>) {
      if (weights == Weights::kLossless) return hold_smallest(context, std::move(dense));
    }
    return hold(context, std::move(dense));
  });
}

std::unique_ptr<PackedMatrix> pack(Context& context, const Rows& weights) {
  return hold_smallest(context, DenseTiles<BFloat16>(context.gpu, weights));
}

}  // namespace tare::cuda
