// Codebook rows, for the CPU. Their words go to WordPanels, and scales stay as they are.
//
// Codes are arranged for byte shuffles, which work within 16 bytes. Those hold a word of each of
// four rows: the rows' first halves, and then their second. The two bytes of a half have its first
// two columns in their low nibbles, and its last two in their high ones.
#pragma once

#include "core/thread_pool.h"
#include "layouts/codebook/format.h"
#include "layouts/quads.h"

namespace tare::codebook {

class Panels {
 public:
  using Element = float;

  Panels(const Type& type, const TensorSource& source, ThreadPool& pool, HostArena& arena,
         int band_rows);

  [[nodiscard]] const Type& type() const { return *type_; }
  [[nodiscard]] std::string_view name() const { return type_->name; }
  [[nodiscard]] const PanelShape& shape() const { return shape_; }
  [[nodiscard]] int64_t bytes() const { return words_.bytes(); }
  [[nodiscard]] const WordPanels& words() const { return words_; }

  /// The levels as 16-bit integers: their low bytes, and then their high ones.
  [[nodiscard]] const uint8_t* level_bytes() const { return level_bytes_.data(); }
  [[nodiscard]] int largest_level() const { return largest_level_; }

  /// The plain decoders: of a row, and of [kPanelRows][padded_columns].
  void decode_row(int row, float* weights) const;
  void decode_panel(int panel, std::span<float> rows) const;

 private:
  const Type* type_;
  PanelShape shape_;
  WordPanels words_;
  alignas(16) std::array<uint8_t, 32> level_bytes_ = {};
  int largest_level_ = 0;
};

}  // namespace tare::codebook
