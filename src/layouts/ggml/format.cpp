#include "layouts/ggml/format.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "core/error.h"

namespace tare::ggml {
namespace {

int integer_at(const Integers& integers, const uint8_t* block, Place place) {
  const int bits = bits_at(block, place);
  return integers.bits() == 8 ? (bits ^ 128) - 128 : bits - integers.zero;
}

float half_at(const uint8_t* block, int offset) {
  Float16 half{};
  std::memcpy(&half, block + offset, sizeof half);
  return widen(half);
}

void decode_row(const Encoding& encoding, std::span<const std::byte> row,
                std::span<float> weights) {
  decode_blocks(*find_type(encoding.format), reinterpret_cast<const uint8_t*>(row.data()), weights);
}

/// Random bytes, but for scales of either sign that keep the weights below about 0.1.
void write_random_block(const Type& type, int64_t seed, std::byte* block) {
  for (int i = 0; i < type.block_bytes; i += 8) {
    const uint64_t bits = mix_bits(seed + i);
    std::memcpy(block + i, &bits, std::min(8, type.block_bytes - i));
  }
  if (type.has_exponent()) {
    block[type.scale_at] = (block[type.scale_at] & std::byte{3}) | std::byte{116};
    return;
  }
  const auto shrink = [&](int half, int bits) {
    const int exponent = std::max(10 - bits - type.multipliers.bits(), 0);
    block[half + 1] = (block[half + 1] & std::byte{0x83}) | static_cast<std::byte>(exponent << 2);
  };
  shrink(type.scale_at, type.has_table() ? 8 : type.codes.bits());
  if (type.has_min()) shrink(type.min_at, 1);
}

TensorSource random_blocks(const Type& type, int rows, int columns) {
  const auto read = [&type](int64_t offset, std::span<std::byte> into) {
    for (int64_t at = 0; at < std::ssize(into); at += type.block_bytes) {
      write_random_block(type, offset + at, &into[at]);
    }
  };
  return {"random codes", DType::kBF16, {rows, columns}, read, encoding_of(type, columns)};
}

template <size_t... Index>
void add_formats(std::vector<WeightFormat>& all, std::index_sequence<Index...> /*types*/) {
  (all.push_back({kTypes[Index].name, kTypes[Index].codes.bits(), kTypes[Index].block_columns,
                  decode_row,
                  [](int rows, int width) { return random_blocks(kTypes[Index], rows, width); }}),
   ...);
}

}  // namespace

const Type* find_type(std::string_view name) {
  const auto* found = std::ranges::find(kTypes, name, &Type::name);
  return found == kTypes.end() ? nullptr : found;
}

const Type* find_type(int number) {
  const auto* found = std::ranges::find(kTypes, number, &Type::number);
  return found == kTypes.end() ? nullptr : found;
}

Encoding encoding_of(const Type& type, int64_t columns) {
  if (columns % type.block_columns != 0) {
    fail("a row of {} has {} columns; expected a multiple of {}", type.name, columns,
         type.block_columns);
  }
  return {type.name, columns / type.block_columns * type.block_bytes};
}

RunScale run_scale(const Type& type, const uint8_t* block, int run) {
  RunScale found{type.has_exponent() ? std::ldexp(1.0F, block[type.scale_at] - 128)
                                     : half_at(block, type.scale_at),
                 type.has_min() ? half_at(block, type.min_at) : 0};
  if (!type.has_multipliers()) return found;
  const auto multiplier = [&](int index) {
    return static_cast<float>(integer_at(type.multipliers, block, type.multiplier_at(index)));
  };
  found.scale *= multiplier(run);
  if (type.has_min()) found.min *= -multiplier(type.runs() + run);
  return found;
}

void decode_blocks(const Type& type, const uint8_t* blocks, std::span<float> weights) {
  for (float* to = weights.data(); to != weights.data() + weights.size();
       blocks += type.block_bytes) {
    for (int run = 0, column = 0; run < type.runs(); ++run) {
      const auto [scale, min] = run_scale(type, blocks, run);
      for (const int end = column + type.run_columns; column < end; ++column) {
        const int code = integer_at(type.codes, blocks, type.codes.at(column));
        *to++ = scale * static_cast<float>(type.has_table() ? type.levels[code] : code) + min;
      }
    }
  }
}

}  // namespace tare::ggml

namespace tare {

void add_ggml_formats(std::vector<WeightFormat>& all) {
  ggml::add_formats(all, std::make_index_sequence<ggml::kTypes.size()>());
}

}  // namespace tare
