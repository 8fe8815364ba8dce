#include "layouts/codebook/format.h"

#include <algorithm>
#include <cstring>

namespace tare::codebook {
namespace {

/// Random codes, and scales that keep the weights below about 0.1.
template <const Type& kType>
TensorSource random_rows(int rows, int columns) {
  const auto read = [words = row_words(columns)](int64_t offset, std::span<std::byte> into) {
    for (int64_t at = 0; at < std::ssize(into); at += 4) {
      const int64_t index = (offset + at) / 4 % words;
      auto word = static_cast<uint32_t>(mix_bits(offset + at));
      const float fraction = static_cast<float>(word >> 8) * 0x1p-24F;
      if (index == 0) {
        word = bit_cast<uint32_t>(kType.has_run_scales ? (1 + fraction) * 2e-5F : 1.0F);
      } else if (index % kBlockWords == 0 && !kType.has_run_scales) {
        word = bit_cast<uint32_t>(fraction * 0.1F);
      } else if (index % kBlockWords == 0) {
        // Scales have no NaN. As in trained weights, few are subnormal: here, only the first row's.
        word = (word & 0x7e7e7e7e) | (offset + at < 4 * words ? 0 : 0x40404040);
      }
      std::memcpy(&into[at], &word, sizeof word);
    }
  };
  return {"random codes", DType::kBF16, {rows, columns}, read, encoding_of(kType, columns)};
}

template <const Type& kType>
WeightFormat format_for() {
  const auto decode = [](const Encoding&, std::span<const std::byte> row,
                         std::span<float> weights) { decode_row(kType, row, weights); };
  return {kType.name, 4, 0, decode, random_rows<kType>};
}

}  // namespace

const Type* find_type(std::string_view name) {
  const auto* found = std::ranges::find(kTypes, name, &Type::name);
  return found == kTypes.end() ? nullptr : *found;
}

void decode_row(const Type& type, std::span<const std::byte> row, std::span<float> weights) {
  const auto word = [&](size_t index) {
    uint32_t value = 0;
    std::memcpy(&value, &row[4 * index], sizeof value);
    return value;
  };
  for (size_t column = 0; column < weights.size(); ++column) {
    const size_t block = 1 + column / kBlockWidth * kBlockWords;
    const auto own = static_cast<int>(column % kBlockWidth);
    const float level = type.levels[word(block + own / 8) >> own % 8 * 4 & 15];
    const float scale = scale_in(word(block + kCodeWords), own / kRunWidth, type.has_run_scales);
    weights[column] = level * scale * bit_cast<float>(word(0));
  }
}

}  // namespace tare::codebook

namespace tare {

void add_codebook_formats(std::vector<WeightFormat>& all) {
  using namespace codebook;
  all.insert(all.end(), {format_for<kNf4>(), format_for<kFp4>(), format_for<kNvfp4>()});
}

}  // namespace tare
