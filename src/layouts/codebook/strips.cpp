#include "layouts/codebook/strips.h"

#include <algorithm>
#include <cstring>

namespace tare::codebook {
namespace {

/// Where in its strip a word of a row goes.
int64_t place_in_strip(int row, int64_t word) {
  const int slot = row % 8 * 4 + row / 8;
  if (word == 0) return kRowScalesAt + slot;
  const int64_t tile = kTilesAt + (word - 1) / kBlockWords * kTileWords;
  const auto own = static_cast<int>((word - 1) % kBlockWords);
  if (own == kCodeWords) return tile + kScalesInTile + slot;
  const int lane = row % 8 * 4 + own % 4;
  return tile + ((row / 16 * 32 + lane) * 4 + own / 4 * 2 + row / 8 % 2);
}

}  // namespace

TensorSource strips_of(const Type& type, const TensorSource& source) {
  const int64_t words = row_words(source.shape[1]);
  const int64_t strip_words = kRowScalesAt + kTileRows * words;
  const auto read = [=, &type, total = source.shape[0], read_rows = source.read](
                        int64_t offset, std::span<std::byte> into) {
    std::ranges::fill(into, std::byte{0});
    std::vector<uint32_t> rows;
    for (int64_t at = 0; at < std::ssize(into); at += 4 * strip_words) {
      const int64_t first = (offset + at) / (4 * strip_words) * kTileRows;
      const int64_t count = std::min<int64_t>(kTileRows, total - first);
      rows.resize(count * words);
      read_rows(4 * first * words, std::as_writable_bytes(std::span(rows)));
      std::memcpy(&into[at], type.levels.data(), sizeof type.levels);
      for (int row = 0; row < count; ++row) {
        for (int64_t word = 0; word < words; ++word) {
          std::memcpy(&into[at + 4 * place_in_strip(row, word)], &rows[row * words + word], 4);
        }
      }
    }
  };
  return {source.name, DType::kF32, {ceil_div(source.shape[0], kTileRows), strip_words}, read};
}

}  // namespace tare::codebook
