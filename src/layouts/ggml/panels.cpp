#include "layouts/ggml/panels.h"

#include <cstring>

namespace tare::ggml {
namespace {

/// Copies a word of each of four rows, four times over, in the way that compilers make shuffles of.
void transpose_words(const uint8_t* from, int64_t row_bytes, uint32_t* to) {
  uint32_t square[4][4];
  for (int row = 0; row < 4; ++row) std::memcpy(square[row], from + row * row_bytes, 16);
  for (int word = 0; word < 4; ++word) {
    for (int row = 0; row < 4; ++row) to[word * WordPanels::kHalfRows + row] = square[row][word];
  }
}

}  // namespace

Panels::Panels(const Type& type, const TensorSource& source, ThreadPool& pool, HostArena& arena)
    : type_(&type),
      shape_(source, type.block_columns),
      words_(arena, shape_.panels(), blocks() * words_in(type)),
      spares_(arena.allocate(shape_.padded_elements() / type.block_columns * spare_bytes(type))) {
  const int64_t row_bytes = source.encoding.row_bytes;
  const int count = words_in(type);
  const int64_t spare = spare_bytes(type);
  std::vector<std::vector<uint8_t>> staging(pool.threads());
  pool.run(shape_.panels(), [&](int panel, int worker) {
    std::vector<uint8_t>& rows = staging[worker];
    rows.resize(shape_.rows_in(panel) * row_bytes);
    source.read(row_bytes * kPanelRows * panel, std::as_writable_bytes(std::span(rows)));
    rows.resize(kPanelRows * row_bytes);
    WordPanels::Cursor to = words(panel);
    uint8_t* scale = spares(panel);
    for (int64_t block = 0; block < row_bytes; block += type.block_bytes, to.skip(count)) {
      for (int row = 0; row < kPanelRows; row += 4) {
        for (int next = 0; next < count; next += 4) {
          const int64_t word = std::min(next, count - 4);
          transpose_words(&rows[row * row_bytes + block + words_at(type) + 4 * word], row_bytes,
                          to.at(word, row));
        }
      }
      for (int row = 0; row < kPanelRows && spare > 0; ++row, scale += spare) {
        const uint8_t* from = &rows[row * row_bytes + block + type.scale_at];
        scale[0] = from[0];
        scale[spare - 1] = from[spare - 1];
      }
    }
  });
}

void Panels::decode_row(int row, float* weights) const {
  const Type& type = *type_;
  const int64_t spare = spare_bytes(type);
  WordPanels::Cursor from = words(row / kPanelRows);
  const uint8_t* scale = spares(row / kPanelRows) + row % kPanelRows * spare;
  std::vector<uint8_t> stored(static_cast<size_t>(blocks()) * type.block_bytes);
  for (size_t block = 0; block < stored.size(); block += type.block_bytes) {
    for (int64_t word = 0; word < words_in(type); ++word, from.skip(1)) {
      std::memcpy(&stored[block + words_at(type) + 4 * word], from.at(0, row % kPanelRows), 4);
    }
    std::copy_n(scale, spare, &stored[block + type.scale_at]);
    scale += kPanelRows * spare;
  }
  decode_blocks(type, stored.data(), std::span(weights, shape_.columns));
}

void Panels::decode_panel(int panel, std::span<BFloat16> rows) const {
  std::vector<float> weights(shape_.columns);
  for (int row = 0; row < kPanelRows; ++row) {
    decode_row(panel * kPanelRows + row, weights.data());
    std::ranges::transform(weights, &rows[row * weights.size()], narrow<BFloat16>);
  }
}

}  // namespace tare::ggml
