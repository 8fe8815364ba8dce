// The CPU's geometry for codes that are multiplied as bytes. A row is a series of 32-bit words, and
// a lane of a vector is one word of one row. Decoded, that is four columns, a quad, which is what a
// processor's byte products add up.
#pragma once

#include "layouts/panel.h"

namespace tare {

/// Words as [half][panel][word][row]. A word of half a panel is a cache line, and the halves are
/// two streams: on Zen 5, a core reads those faster than it does one or four.
class WordPanels {
 public:
  static constexpr int kHalfRows = kPanelRows / 2;

  WordPanels(HostArena& arena, int panels, int row_words)
      : row_words_(row_words), halves_(arena, 2, int64_t{4} * panels * row_words * kHalfRows) {}

  /// A word of a panel, and those after it.
  struct Cursor {
    uint32_t* halves[2];

    [[nodiscard]] uint32_t* at(int64_t word, int row) const {
      return halves[row / kHalfRows] + word * kHalfRows + row % kHalfRows;
    }
    void skip(int64_t words) {
      halves[0] += words * kHalfRows;
      halves[1] += words * kHalfRows;
      // Otherwise GCC works out each word's address apart, and runs out of registers for them.
      asm("" : "+r"(halves[0]), "+r"(halves[1]));
    }
  };

  [[nodiscard]] Cursor of(int64_t panel) const {
    auto* first = reinterpret_cast<uint32_t*>(halves_.first()) + panel * row_words_ * kHalfRows;
    return {{first, first + halves_.stride() / 4}};
  }
  [[nodiscard]] int64_t bytes() const { return halves_.bytes(); }

 private:
  int row_words_;
  Planes halves_;
};

}  // namespace tare
