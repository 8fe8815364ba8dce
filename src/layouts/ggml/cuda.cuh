// The CUDA decoder of ggml's blocks. A weight is made in F32, as the plain decoder makes it, and
// reaches the tensor cores rounded to BF16. Branches on the type are the same for every thread.
#pragma once

#include "device/cuda.h"
#include "device/uploader.h"
#include "layouts/ggml/strips.h"
#include "layouts/tile.cuh"

namespace tare::ggml {

/// Quad number `quad` of a field that begins at `words`.
template <int Width>
__device__ __forceinline__ uint32_t quad_in(const uint32_t* words, int quad) {
  return words[quad * Width / 8] >> quad * Width % 8 & 0x01010101U * ((1 << Width) - 1);
}

template <int Low, int High = 0>
__device__ __forceinline__ void split_quads(const uint32_t* words, uint32_t* quads) {
#pragma unroll
  for (int quad = 0; quad < kLaneQuads; ++quad) {
    quads[quad] = quad_in<Low>(words, quad);
    if constexpr (High > 0) quads[quad] |= quad_in<High>(words + 2 * Low, quad) << Low;
  }
}

/// The bytes of a table of 16 that a quad of nibbles stands for.
__device__ __forceinline__ uint32_t look_up(const uint32_t (&table)[4], uint32_t quad) {
  const uint32_t nibbles = permute(quad | quad >> 4, 0, 0x4420);
  return permute(permute(table[0], table[1], nibbles & 0x7777),
                 permute(table[2], table[3], nibbles & 0x7777), 0x3210 | (nibbles & 0x8888) >> 1);
}

/// A whole number is exact in the mantissa of 2^23, which is quicker than converting it.
constexpr uint32_t kCountingFloat = 0x4b000000;

__device__ __forceinline__ float difference(uint32_t counting, int zero) {
  return bit_cast<float>(counting) - bit_cast<float>(kCountingFloat | zero);
}

class Tiles {
 public:
  using Element = BFloat16;
  using Decoded = Fragment<BFloat16>;

  struct View : StripForm {
    const std::byte* strips;

    [[nodiscard]] __device__ __forceinline__ const uint4* tile(int strip, int index) const {
      return reinterpret_cast<const uint4*>(strips + strip * bytes + int64_t{index} * tile_bytes);
    }
    [[nodiscard]] __device__ __forceinline__ const uint4* record(int strip, int tile) const {
      return reinterpret_cast<const uint4*>(strips + strip * bytes + records +
                                            int64_t{tile >> record_shift} * kRecordBytes);
    }

    __device__ __forceinline__ void prefetch(int strip, TileRange range) const {
      prefetch_range(tile(strip, range.first), tile(strip, range.end));
    }
    __device__ __forceinline__ void prefetch_metadata(int strip, TileRange range) const {
      if (has_records) prefetch_range(record(strip, range.first), record(strip, range.end));
    }
  };

  class Reader {
   public:
    static constexpr int kSharedBytes = 0;

    struct Loaded {
      uint32_t codes[kLaneQuads];
      uint4 groups;
      uint4 records;
    };

    __device__ Reader(const View& view, int strip, int tile, std::byte* /*shared*/)
        : view_(view), strip_(strip), tile_(tile) {}

    __device__ __forceinline__ Loaded fetch() {
      const uint4* tile = view_.tile(strip_, tile_);
      Loaded loaded = {};
#pragma unroll
      for (int i = 0; i < kLaneQuads / 2; ++i) {
        if (i >= view_.bits) continue;
        const uint2 piece = load_once(reinterpret_cast<const uint2*>(tile) + i * kWarp + lane_id());
        loaded.codes[2 * i] = piece.x;
        loaded.codes[2 * i + 1] = piece.y;
      }
      loaded.groups = load_once(tile + view_.bits * (kPieceBytes / 16) + lane_id() / 4);
      // Through the first-level cache, since the tiles of a block ask for the same one.
      if (view_.has_records) loaded.records = __ldg(view_.record(strip_, tile_) + lane_id() / 4);
      ++tile_;
      return loaded;
    }

    template <class Use>
    __device__ __forceinline__ void decode(const Loaded& loaded, const Use& use) const {
      uint32_t quads[kLaneQuads];
      split(loaded.codes, quads);
      RunScale scales[2 * kChunks];
      find_scales(loaded, scales);
      const auto weights = [&](int number) {
        const auto [scale, min] = scales[number];
        Fragment<BFloat16> fragment;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          float pair[2];
#pragma unroll
          for (int j = 0; j < 2; ++j) {
            const uint32_t code =
                permute(quads[2 * number + i / 2], kCountingFloat, 0x7440 + i % 2 * 2 + j);
            pair[j] = fmaf(scale, difference(code, view_.zero), min);
          }
          fragment.words[i] = narrow_pair<BFloat16>(pair[0], pair[1]);
        }
        return fragment;
      };
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk)
        use(chunk, weights(2 * chunk), weights(2 * chunk + 1));
    }

   private:
    __device__ __forceinline__ void split(const uint32_t* codes, uint32_t* quads) const {
      // clang-format off
      switch (view_.bits) {
        case 2: split_quads<2>(codes, quads); break;
        case 3: split_quads<2, 1>(codes, quads); break;
        case 4: split_quads<4>(codes, quads); break;
        case 5: split_quads<4, 1>(codes, quads); break;
        case 6: split_quads<4, 2>(codes, quads); break;
        default: split_quads<8>(codes, quads);
      }
      // clang-format on
      if (!view_.has_table) return;
#pragma unroll
      for (int quad = 0; quad < kLaneQuads; ++quad) quads[quad] = look_up(view_.table, quads[quad]);
    }

    /// Of each fragment. A branch between chunks would keep wgmma from running them together.
    __device__ __forceinline__ void find_scales(const Loaded& loaded, RunScale* scales) const {
      const auto groups = bit_cast<Fragment<Float16>>(loaded.groups);
      const auto records = bit_cast<Fragment<Float16>>(loaded.records);
      const auto recorded = [&](int fragment, int index) {
        return widen(records[fragment / 4 * 4 + fragment % 2 * 2 + index]);
      };
      if (view_.multiplier_bits == 0) {
#pragma unroll
        for (int i = 0; i < 2 * kChunks; ++i) {
          scales[i] = {view_.has_exponent ? widen(BFloat16{groups[i].bits}) : widen(groups[i]),
                       recorded(i, i / 2 % 2)};
        }
        return;
      }
      const auto multiplier = [&](int fragment, int index, int zero) {
        const int shift =
            lane_id() / 2 % 2 * view_.second_run_shift + index * view_.multiplier_bits;
        return difference(
            (groups[fragment].bits >> shift & ((1 << view_.multiplier_bits) - 1)) | kCountingFloat,
            zero);
      };
#pragma unroll
      for (int i = 0; i < 2 * kChunks; ++i) {
        scales[i] = {recorded(i, 0) * multiplier(i, 0, view_.multiplier_zero),
                     -recorded(i, 1) * multiplier(i, 1, 0)};
      }
    }

    const View& view_;
    int strip_;
    int tile_;
  };

  Tiles(const Type& type, Gpu& gpu, Uploader& uploader, const TensorSource& source)
      : name_(type.name),
        form_(type, source),
        strips_(gpu.allocate(form_.shape.strips() * form_.bytes)) {
    // The strips travel as rows of words.
    const auto words = static_cast<int>(form_.bytes / 4);
    uploader.upload(gpu, strips_of(type, source),
                    {strips_.as(), DType::kF32, form_.shape.strips(), words, words});
  }

  [[nodiscard]] std::string_view name() const { return name_; }
  [[nodiscard]] View view() const { return {form_, strips_.as()}; }
  [[nodiscard]] int64_t bytes() const { return strips_.bytes(); }

 private:
  std::string_view name_;
  StripForm form_;
  Buffer strips_;
};

}  // namespace tare::ggml

namespace tare {

template <class Hold>
void pack_ggml(dev::Cuda& device, const TensorSource& source, Weights /*weights*/,
               const Hold& hold) {
  if (const ggml::Type* type = ggml::find_type(source.encoding.format)) {
    hold(ggml::Tiles(*type, device.gpu, device.uploader, source));
  }
}

}  // namespace tare
