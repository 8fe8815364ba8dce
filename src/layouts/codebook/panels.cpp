#include "layouts/codebook/panels.h"

#include <cmath>
#include <cstring>

namespace tare::codebook {
namespace {

constexpr uint16_t swap_inner_nibbles(uint16_t half) {
  return (half & 0xf00f) | (half >> 4 & 0x00f0) | (half << 4 & 0x0f00);
}

/// Copies a row into its panel, or out of it.
template <bool IntoPanel>
void copy_row(std::span<uint16_t> halves, const WordPanels& words, int panel, int row) {
  for (int64_t word = 0; word < std::ssize(halves) / 2; ++word) {
    const bool is_scale = word % kBlockWords == 0;
    auto* four_rows = reinterpret_cast<std::byte*>(words.at(panel, word, row - row % 4));
    for (int64_t side = 0; side < 2; ++side) {
      std::byte* place =
          four_rows + 2 * (is_scale ? row % 4 * int64_t{2} + side : side * 4 + row % 4);
      uint16_t& half = halves[2 * word + side];
      if (!IntoPanel) std::memcpy(&half, place, sizeof half);
      if (!is_scale) half = swap_inner_nibbles(half);
      if (IntoPanel) std::memcpy(place, &half, sizeof half);
    }
  }
}

}  // namespace

Panels::Panels(const Type& type, const TensorSource& source, ThreadPool& pool, HostArena& arena,
               int band_rows)
    : type_(&type),
      shape_(source, kBlockWidth),
      words_(arena, shape_.panels(), static_cast<int>(row_words(shape_.columns)), band_rows) {
  for (size_t code = 0; code < type.levels.size(); ++code) {
    const auto level = static_cast<int>(std::lround(type.levels[code] * type.multiple));
    level_bytes_[code] = static_cast<uint8_t>(level);
    level_bytes_[16 + code] = static_cast<uint8_t>(level >> 8);
    largest_level_ = std::max(largest_level_, std::abs(level));
  }
  const int64_t halves = 2 * row_words(shape_.columns);
  std::vector<std::vector<uint16_t>> staging(pool.threads());
  pool.run(shape_.panels(), [&](int panel, int worker) {
    std::vector<uint16_t>& rows = staging[worker];
    rows.resize(shape_.rows_in(panel) * halves);
    source.read(2 * halves * kPanelRows * panel, std::as_writable_bytes(std::span(rows)));
    rows.resize(kPanelRows * halves);
    for (int row = 0; row < kPanelRows; ++row) {
      copy_row<true>(std::span(rows).subspan(row * halves, halves), words_, panel, row);
    }
  });
}

void Panels::decode_row(int row, float* weights) const {
  std::vector<uint16_t> halves(2 * row_words(shape_.columns));
  copy_row<false>(halves, words_, row / kPanelRows, row % kPanelRows);
  codebook::decode_row(*type_, std::as_bytes(std::span(halves)),
                       std::span(weights, shape_.columns));
}

void Panels::decode_panel(int panel, std::span<float> rows) const {
  for (int row = 0; row < kPanelRows; ++row) {
    decode_row(panel * kPanelRows + row, &rows[int64_t{row} * shape_.padded_columns()]);
  }
}

}  // namespace tare::codebook
