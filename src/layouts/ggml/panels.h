// ggml's blocks, for the CPU. A block's words go to WordPanels, and keep their size and their
// scales. Only the bits of the codes move, so that every group of 32 columns has words of its own,
// in which a quad takes few instructions to reach. One or two bytes may be left over, which are
// then the block's scale, and lie apart as [panel][block][row].
#pragma once

#include "core/thread_pool.h"
#include "layouts/ggml/format.h"
#include "layouts/quads.h"

namespace tare::ggml {

constexpr int words_in(const Type& type) { return type.block_bytes / 4; }
constexpr int spare_bytes(const Type& type) { return type.block_bytes % 4; }
/// The byte of a block at which its words begin.
constexpr int words_at(const Type& type) { return type.scale_at == 0 ? spare_bytes(type) : 0; }

constexpr int code_words(const Type& type) { return type.block_columns * type.codes.bits() / 32; }
/// Those with scales, which come first. Each group then has as many words as a code has bits.
constexpr int header_words(const Type& type) { return words_in(type) - code_words(type); }

/// Where a stored word goes that holds no codes.
constexpr int place_in_header(const Type& type, int stored_word) {
  return stored_word < header_words(type) ? stored_word : stored_word - code_words(type);
}

/// Bits that lie at the same place in each byte of one of a group's words.
struct Piece {
  int word;
  int shift;
  int width;
};

/// The piece of a quad's codes that begins with their bit number `bit`. A byte has as many whole
/// codes as fit. The bits above those, word after word, make up the last quads.
constexpr Piece piece_of(int code_bits, int quad, int bit) {
  const int whole = 8 / code_bits * code_bits;
  if (quad < whole) return {quad % code_bits, quad / code_bits * code_bits + bit, code_bits - bit};
  const int spare = 8 - whole;
  const int index = (quad - whole) * code_bits + bit;
  return {index / spare, whole + index % spare, std::min(code_bits - bit, spare - index % spare)};
}

/// The bits of `mask` in a word of a panel's block are those of a stored word, rotated left.
struct Move {
  int stored_word;
  int word;
  int rotation;
  uint32_t mask;
};

class Panels {
 public:
  using Element = BFloat16;

  Panels(const Type& type, const TensorSource& source, ThreadPool& pool, HostArena& arena,
         int band_rows);

  [[nodiscard]] const Type& type() const { return *type_; }
  [[nodiscard]] std::string_view name() const { return type_->name; }
  [[nodiscard]] const PanelShape& shape() const { return shape_; }
  [[nodiscard]] int64_t bytes() const { return words_.bytes() + spares_.bytes(); }
  [[nodiscard]] const WordPanels& words() const { return words_; }
  [[nodiscard]] uint8_t* spares(int panel) const {
    return spares_.as<uint8_t>() + int64_t{panel} * blocks() * kPanelRows * spare_bytes(*type_);
  }

  /// The plain decoders: of a row, and of [kPanelRows][columns], rounding to BF16.
  void decode_row(int row, float* weights) const;
  void decode_panel(int panel, std::span<BFloat16> rows) const;

 private:
  [[nodiscard]] int blocks() const { return shape_.columns / type_->block_columns; }

  const Type* type_;
  std::span<const Move> moves_;
  PanelShape shape_;
  WordPanels words_;
  Buffer spares_;
};

}  // namespace tare::ggml
