// The CPU's geometry for codes that are multiplied as bytes. A row is a series of 32-bit words, and
// a lane of a vector is one word of one row. Decoded, that is four columns, a quad, which is what a
// processor's byte products add up.
#pragma once

#include "layouts/panel.h"

namespace tare {

/// Words as [band][panel][word][row]. A band is 8 or 16 of a panel's rows, and a stream of its own.
class WordPanels {
 public:
  WordPanels(HostArena& arena, int panels, int row_words, int band_rows)
      : row_words_(row_words),
        band_rows_(band_rows),
        bands_(arena, kPanelRows / band_rows, int64_t{4} * panels * row_words * band_rows) {}

  [[nodiscard]] uint32_t* band(int64_t panel, int index) const {
    return reinterpret_cast<uint32_t*>(bands_.first() + index * bands_.stride()) +
           panel * row_words_ * band_rows_;
  }
  [[nodiscard]] uint32_t* at(int64_t panel, int64_t word, int row) const {
    return band(panel, row / band_rows_) + word * band_rows_ + row % band_rows_;
  }
  [[nodiscard]] int band_rows() const { return band_rows_; }
  [[nodiscard]] int64_t bytes() const { return bands_.bytes(); }

 private:
  int row_words_;
  int band_rows_;
  Planes bands_;
};

}  // namespace tare
