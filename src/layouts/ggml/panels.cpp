#include "layouts/ggml/panels.h"

#include <bit>
#include <cstring>

#include "layouts/groups.h"

namespace tare::ggml {
namespace {

/// Rows that are written together, which every band is a multiple of.
constexpr int kWrittenRows = 8;
constexpr int kMostWords = words_in(std::ranges::max(kTypes, {}, &Type::block_bytes));

/// They are in order of the words that they fill.
std::vector<Move> plan_moves(const Type& type) {
  const int bits = type.codes.bits();
  const int first = header_words(type);
  std::vector<Move> moves;
  for (int column = 0; column < type.block_columns; ++column) {
    const auto [low, high] = type.codes.at(column);
    for (int bit = 0; bit < bits; ++bit) {
      const Bits field = bit < low.width ? low : high;
      const int from = 8 * (field.byte - words_at(type)) + field.shift +
                       (bit < low.width ? bit : bit - low.width);
      const Piece piece = piece_of(bits, column % kGroupColumns / 4, bit);
      const int to = column % 4 * 8 + piece.shift;
      const Move move{from / 32, first + column / kGroupColumns * bits + piece.word,
                      (to - from) & 31, 0};
      auto same = std::ranges::find_if(moves, [&](const Move& other) {
        return other.stored_word == move.stored_word && other.word == move.word &&
               other.rotation == move.rotation;
      });
      if (same == moves.end()) same = moves.insert(same, move);
      same->mask |= 1U << to;
    }
  }
  for (int word = 0; word < words_in(type); ++word) {
    if (std::ranges::find(moves, word, &Move::stored_word) != moves.end()) continue;
    moves.push_back({word, place_in_header(type, word), 0, ~0U});
  }
  std::ranges::sort(moves, {}, &Move::word);
  return moves;
}

std::span<const Move> moves_of(const Type& type) {
  static const auto all = [] {
    std::array<std::vector<Move>, kTypes.size()> each;
    std::ranges::transform(kTypes, each.begin(), plan_moves);
    return each;
  }();
  return all[&type - kTypes.data()];
}

/// Copies a word of each of four rows, four times over, in the way that compilers make shuffles of.
void transpose_words(const uint8_t* from, int64_t row_bytes, uint32_t* to) {
  uint32_t square[4][4];
  for (int row = 0; row < 4; ++row) std::memcpy(square[row], from + row * row_bytes, 16);
  for (int word = 0; word < 4; ++word) {
    for (int row = 0; row < 4; ++row) to[word * kWrittenRows + row] = square[row][word];
  }
}

/// Writes one block of kWrittenRows rows into their band.
void write_words(std::span<const Move> moves, const uint8_t* from, int64_t row_bytes, uint32_t* to,
                 int band_rows) {
  using Four [[gnu::vector_size(16)]] = uint32_t;
  const int count = moves.back().word + 1;
  Four stored[kMostWords][kWrittenRows / 4];
  for (int row = 0; row < kWrittenRows; row += 4) {
    for (int next = 0; next < count; next += 4) {
      const int64_t word = std::min(next, count - 4);
      transpose_words(from + row * row_bytes + 4 * word, row_bytes,
                      reinterpret_cast<uint32_t*>(&stored[word][row / 4]));
    }
  }
  for (auto move = moves.begin(); move != moves.end(); to += band_rows) {
    Four words[kWrittenRows / 4] = {};
    for (const int word = move->word; move != moves.end() && move->word == word; ++move) {
      for (int i = 0; i < kWrittenRows / 4; ++i) {
        const Four bits = stored[move->stored_word][i];
        words[i] |= (bits << move->rotation | bits >> (-move->rotation & 31)) & move->mask;
      }
    }
    std::memcpy(to, words, sizeof words);
  }
}

}  // namespace

Panels::Panels(const Type& type, const TensorSource& source, ThreadPool& pool, HostArena& arena,
               int band_rows)
    : type_(&type),
      moves_(moves_of(type)),
      shape_(source, type.block_columns),
      words_(arena, shape_.panels(), blocks() * words_in(type), band_rows),
      spares_(arena.allocate(shape_.padded_elements() / type.block_columns * spare_bytes(type))) {
  const int64_t row_bytes = source.encoding.row_bytes;
  const int64_t spare = spare_bytes(type);
  std::vector<std::vector<uint8_t>> staging(pool.threads());
  pool.run(shape_.panels(), [&](int panel, int worker) {
    std::vector<uint8_t>& rows = staging[worker];
    rows.resize(shape_.rows_in(panel) * row_bytes);
    source.read(row_bytes * kPanelRows * panel, std::as_writable_bytes(std::span(rows)));
    rows.resize(kPanelRows * row_bytes);
    uint8_t* scale = spares(panel);
    for (int64_t block = 0, word = 0; block < row_bytes;
         block += type.block_bytes, word += words_in(type)) {
      for (int row = 0; row < kPanelRows; row += kWrittenRows) {
        write_words(moves_, &rows[row * row_bytes + block + words_at(type)], row_bytes,
                    words_.at(panel, word, row), band_rows);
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
  const uint32_t* from = words_.at(row / kPanelRows, 0, row % kPanelRows);
  const int64_t step = words_.band_rows();
  const uint8_t* scale = spares(row / kPanelRows) + row % kPanelRows * spare;
  std::vector<uint8_t> stored(static_cast<size_t>(blocks()) * type.block_bytes);
  for (size_t block = 0; block < stored.size(); block += type.block_bytes) {
    uint32_t words[kMostWords] = {};
    for (const Move& move : moves_) {
      words[move.stored_word] |= std::rotr(from[move.word * step] & move.mask, move.rotation);
    }
    std::memcpy(&stored[block + words_at(type)], words, sizeof words[0] * words_in(type));
    std::copy_n(scale, spare, &stored[block + type.scale_at]);
    from += words_in(type) * step;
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
