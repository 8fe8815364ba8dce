// Four-bit codes that stand for the levels of a codebook: bitsandbytes' NF4 and FP4, and NVFP4.
//
// A row is 32-bit words: its own F32 scale, and then nine for each block of 64 columns. Eight hold
// the codes, from the lowest bits up. The ninth is the block's F32 scale, or in NVFP4 an E4M3 scale
// for each run of 16 columns. A weight is level * scale * the row's scale. No file holds such rows.
#pragma once

#include <array>
#include <span>
#include <string_view>

#include "core/numeric.h"
#include "layouts/encodings.h"

namespace tare::codebook {

constexpr int kBlockWidth = 64;
constexpr int kRunWidth = 16;
constexpr int kRuns = kBlockWidth / kRunWidth;
constexpr int kCodeWords = kBlockWidth / 8;
constexpr int kBlockWords = kCodeWords + 1;

struct Type {
  std::string_view name;
  std::array<float, 16> levels;
  /// The CPU multiplies by the 16-bit integers nearest to this times the levels.
  float multiple;
  bool has_run_scales = false;
};

inline constexpr Type kNf4 = {
    "nf4",
    {-1.0F, -0.6961928009986877F, -0.5250730514526367F, -0.39491748809814453F,
     -0.28444138169288635F, -0.18477343022823334F, -0.09105003625154495F, 0.0F,
     0.07958029955625534F, 0.16093020141124725F, 0.24611230194568634F, 0.33791524171829224F,
     0.44070982933044434F, 0.5626170039176941F, 0.7229568362236023F, 1.0F},
    32767};
inline constexpr Type kFp4 = {"fp4",
                              {0, 1.0F / 192, 2.0F / 3, 1, 1.0F / 3, 0.5F, 1.0F / 6, 0.25F, 0,
                               -1.0F / 192, -2.0F / 3, -1, -1.0F / 3, -0.5F, -1.0F / 6, -0.25F},
                              192};
inline constexpr Type kNvfp4 = {
    "nvfp4", {0, 0.5F, 1, 1.5F, 2, 3, 4, 6, 0, -0.5F, -1, -1.5F, -2, -3, -4, -6}, 512, true};
inline constexpr std::array kTypes = {&kNf4, &kFp4, &kNvfp4};

/// Null if none has that name.
const Type* find_type(std::string_view name);

constexpr int64_t row_words(int64_t columns) {
  return 1 + ceil_div(columns, kBlockWidth) * kBlockWords;
}

inline Encoding encoding_of(const Type& type, int64_t columns) {
  return {type.name, 4 * row_words(columns)};
}

/// An E4M3 number in the lowest bits of an F32's exponent is less than its value by this factor.
constexpr float kE4m3Rebias = 0x1p120F;

/// The scale of a run, from its block's last word.
TARE_HOST_DEVICE float scale_in(uint32_t word, int run, bool has_run_scales) {
  return has_run_scales ? bit_cast<float>((word >> 8 * run & 0x7f) << 20) * kE4m3Rebias
                        : bit_cast<float>(word);
}

/// The plain decoder.
void decode_row(const Type& type, std::span<const std::byte> row, std::span<float> weights);

}  // namespace tare::codebook

namespace tare {

void add_codebook_formats(std::vector<WeightFormat>& all);

}  // namespace tare
