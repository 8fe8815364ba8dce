// The block formats of ggml, which GGUF files hold. The facts are those of ggml's own decoders.
//
// A row is a series of blocks, of 32 or 256 columns. In every type a weight is
//   scale * multiplier * level(code) + min * min_multiplier,
// where the scale and the min belong to the block. Only blocks of 256 have multipliers: small
// integers, one for each run of 16 or 32 columns. Types differ in which of these they have and in
// where the bits lie, so a type is a line of a table, and every decoder is written once.
#pragma once

#include <array>
#include <span>
#include <string_view>

#include "core/numeric.h"
#include "layouts/encodings.h"

namespace tare::ggml {

/// Some bits of one byte of a block.
struct Bits {
  int byte;
  int shift;
  int width;
};

/// An array of small numbers. The first `run` have the lowest bits of as many bytes, the next
/// have the bits above those, and so on until the bytes are full and the next `run` bytes begin.
struct Field {
  int offset = 0;
  int width = 0;  ///< Zero if the type lacks the field.
  int run = 1;

  [[nodiscard]] constexpr Bits at(int index) const {
    const int bit = index / run * width;
    return {offset + bit / 8 * run + index % run, bit % 8, width};
  }
};

/// Where the low and the high bits of one number lie.
struct Place {
  Bits low;
  Bits high;
};

/// An array of integers: the bits of two fields less `zero`, or signed bytes.
struct Integers {
  Field low = {};
  Field high = {};
  int zero = 0;

  [[nodiscard]] constexpr int bits() const { return low.width + high.width; }
  [[nodiscard]] constexpr Place at(int index) const { return {low.at(index), high.at(index)}; }
};

using Levels = std::array<int8_t, 16>;
constexpr Levels kNonlinearLevels = {-127, -104, -83, -65, -49, -35, -22, -10,
                                     1,    13,   25,  38,  53,  69,  89,  113};
/// Twice the values of E2M1.
constexpr Levels kFp4Levels = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

struct Type {
  std::string_view name;
  int number;  ///< In GGUF.
  int block_columns;
  int block_bytes;
  Integers codes;
  Levels levels = {};  ///< Of each code. If all are zero, a code is its own level.
  int scale_at = 0;    ///< An F16, unless has_exponent().
  int min_at = 0;      ///< An F16, or zero for none. Beside multipliers it is stored negated.
  int run_columns = 32;
  /// The scale's, and then the min's. A `run` of zero is the arrangement of Q4_K and Q5_K.
  Integers multipliers = {};

  [[nodiscard]] constexpr int runs() const { return block_columns / run_columns; }
  [[nodiscard]] constexpr bool has_table() const { return levels[1] != 0; }
  [[nodiscard]] constexpr bool has_min() const { return min_at != 0; }
  [[nodiscard]] constexpr bool has_multipliers() const { return multipliers.bits() != 0; }
  /// Whether the scale is one byte e, which stands for 2^(e - 128).
  [[nodiscard]] constexpr bool has_exponent() const { return block_bytes % 2 != 0; }

  [[nodiscard]] constexpr Place multiplier_at(int index) const {
    if (multipliers.low.run != 0) return multipliers.at(index);
    const int byte = multipliers.low.offset + index / 8 * 4 + index % 4;
    if (index % 8 < 4) return {{byte, 0, 4}, {byte, 4, 2}};
    return {{multipliers.low.offset + 8 + index % 4, index / 8 * 4, 4}, {byte, 6, 2}};
  }
};

// clang-format off
inline constexpr std::array<Type, 13> kTypes = {{
  //             block     codes                             levels  scale, min, run  multipliers
  {"Q8_0",    8,  32,  34, {{2, 8, 32}}},
  {"Q4_0",    2,  32,  18, {{2, 4, 16}, {}, 8}},
  {"Q4_1",    3,  32,  20, {{4, 4, 16}},                     {},   0,  2},
  {"Q5_0",    6,  32,  22, {{6, 4, 16}, {2, 1, 1}, 16}},
  {"Q5_1",    7,  32,  24, {{8, 4, 16}, {4, 1, 1}},          {},   0,  2},
  {"Q2_K",   10, 256,  84, {{16, 2, 32}},                    {},  80, 82, 16, {{0, 4, 16}}},
  {"Q3_K",   11, 256, 110, {{32, 2, 32}, {0, 1, 32}, 4},     {}, 108,  0, 16,
                                                             {{96, 4, 8}, {104, 2, 4}, 32}},
  {"Q4_K",   12, 256, 144, {{16, 4, 32}},                    {},   0,  2, 32, {{4, 4, 0}, {4, 2}}},
  {"Q5_K",   13, 256, 176, {{48, 4, 32}, {16, 1, 32}},       {},   0,  2, 32, {{4, 4, 0}, {4, 2}}},
  {"Q6_K",   14, 256, 210, {{0, 4, 64}, {128, 2, 32}, 32},   {}, 208,  0, 16, {{192, 8, 16}}},
  {"IQ4_NL", 20,  32,  18, {{2, 4, 16}},       kNonlinearLevels},
  {"IQ4_XS", 23, 256, 136, {{8, 4, 16}},       kNonlinearLevels,   0,  0, 32,
                                                             {{4, 4, 1}, {2, 2, 1}, 32}},
  {"MXFP4",  39,  32,  17, {{1, 4, 16}},             kFp4Levels},
}};
// clang-format on

/// Null if none has that name, or that number.
const Type* find_type(std::string_view name);
const Type* find_type(int number);

/// Calls `use` with the type's index in kTypes, as a std::integral_constant.
template <size_t Index = 0, class Use>
void with_index_of(const Type& type, const Use& use) {
  if (&type == &kTypes[Index]) return use(std::integral_constant<size_t, Index>{});
  if constexpr (Index + 1 < kTypes.size()) with_index_of<Index + 1>(type, use);
}

/// Throws unless the columns are whole blocks.
Encoding encoding_of(const Type& type, int64_t columns);

/// The bits at a place, side by side.
inline int bits_at(const uint8_t* block, Place place) {
  const auto of = [&](Bits bits) {
    return block[bits.byte] >> bits.shift & ((1 << bits.width) - 1);
  };
  return of(place.low) | of(place.high) << place.low.width;
}

/// What the columns of a run share: a weight is scale * level + min. Both are exact.
struct RunScale {
  float scale;
  float min;
};

RunScale run_scale(const Type& type, const uint8_t* block, int run);

/// The plain decoder, of whole blocks.
void decode_blocks(const Type& type, const uint8_t* blocks, std::span<float> weights);

}  // namespace tare::ggml

namespace tare {

void add_ggml_formats(std::vector<WeightFormat>& all);

}  // namespace tare
