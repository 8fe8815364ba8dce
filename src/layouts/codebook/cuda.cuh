// The CUDA decoder of codebook rows. A level times its scale goes to the tensor cores in BF16, and
// the row's scale meets their F32 sum. For NVFP4 that is exact, and for NF4 and FP4 it is the
// rounding that bitsandbytes makes.
#pragma once

#include "device/cuda.h"
#include "layouts/codebook/strips.h"
#include "layouts/scaled/cuda.cuh"

namespace tare::codebook {

class Tiles {
 public:
  using Element = BFloat16;
  using Decoded = ScaledFragment<BFloat16>;

  struct View {
    TileShape shape;
    bool has_run_scales;
    const uint32_t* strips;

    [[nodiscard]] __device__ __forceinline__ const uint32_t* strip_at(int strip) const {
      return strips + strip * (kTilesAt + int64_t{shape.across()} * kTileWords);
    }
    [[nodiscard]] __device__ __forceinline__ const uint4* tile(int strip, int index) const {
      return reinterpret_cast<const uint4*>(strip_at(strip) + kTilesAt +
                                            int64_t{index} * kTileWords);
    }

    __device__ __forceinline__ void prefetch(int strip, TileRange range) const {
      prefetch_range(tile(strip, range.first), tile(strip, range.end));
    }
    __device__ __forceinline__ void prefetch_metadata(int /*strip*/, TileRange /*range*/) const {}
  };

  class Reader {
   public:
    /// The levels, each in a bank of its own.
    static constexpr int kSharedBytes = sizeof(Type::levels);

    struct Loaded {
      uint4 codes[2];
      uint4 scales;
    };

    __device__ __forceinline__ Reader(const View& view, int strip, int tile, std::byte* shared)
        : next_(view.tile(strip, tile)),
          levels_(reinterpret_cast<float*>(shared)),
          row_scales_(__ldg(reinterpret_cast<const uint4*>(view.strip_at(strip) + kRowScalesAt) +
                            lane_id() / 4)),
          has_run_scales_(view.has_run_scales) {
      if (lane_id() < 16) {
        levels_[lane_id()] = bit_cast<float>(__ldg(view.strip_at(strip) + lane_id()));
      }
      __syncwarp();
    }

    __device__ __forceinline__ Loaded fetch() {
      const Loaded loaded{{load_once(next_ + lane_id()), load_once(next_ + kWarp + lane_id())},
                          load_once(next_ + kScalesInTile / 4 + lane_id() / 4)};
      next_ += kTileWords / 4;
      return loaded;
    }

    template <class Use>
    __device__ __forceinline__ void decode(const Loaded& loaded, const Use& use) const {
      const auto weights = [&](int chunk, int lower) {
        const int row = chunk / 2 * 2 + lower;
        const uint32_t codes = word_in(loaded.codes[chunk / 2], chunk % 2 * 2 + lower);
        const float scale = scale_in(word_in(loaded.scales, row), column_in_tile(chunk) / kRunWidth,
                                     has_run_scales_);
        Decoded fragment{{}, bit_cast<float>(word_in(row_scales_, row))};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          fragment.levels.words[i] = narrow_pair<BFloat16>(
              levels_[codes >> 8 * i & 15] * scale, levels_[codes >> (8 * i + 4) & 15] * scale);
        }
        return fragment;
      };
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk)
        use(chunk, weights(chunk, 0), weights(chunk, 1));
    }

   private:
    __device__ __forceinline__ static uint32_t word_in(uint4 words, int index) {
      return bit_cast<Fragment<BFloat16>>(words).words[index];
    }

    const uint4* next_;
    float* levels_;
    uint4 row_scales_;  ///< Of this lane's four rows.
    bool has_run_scales_;
  };

  Tiles(const Type& type, Gpu& gpu, Uploader& uploader, const TensorSource& source)
      : type_(&type), shape_{static_cast<int>(source.shape[0]), static_cast<int>(source.shape[1])} {
    const TensorSource strips = strips_of(type, source);
    const auto words = static_cast<int>(strips.shape[1]);
    strips_ = gpu.allocate(strips.bytes());
    uploader.upload(gpu, strips, {strips_.as(), DType::kF32, shape_.strips(), words, words});
  }

  [[nodiscard]] std::string_view name() const { return type_->name; }
  [[nodiscard]] View view() const {
    return {shape_, type_->has_run_scales, strips_.as<uint32_t>()};
  }
  [[nodiscard]] int64_t bytes() const { return strips_.bytes(); }

 private:
  const Type* type_;
  TileShape shape_;
  Buffer strips_;
};

}  // namespace tare::codebook

namespace tare {

template <class Hold>
void pack_codebook(dev::Cuda& device, const TensorSource& source, Weights /*weights*/,
                   const Hold& hold) {
  if (const codebook::Type* type = codebook::find_type(source.encoding.format)) {
    hold(codebook::Tiles(*type, device.gpu, device.uploader, source));
  }
}

}  // namespace tare
