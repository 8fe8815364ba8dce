// The fixed codes of docs/formats/array.md. They were fitted to climate fields and terrain.
#include <algorithm>
#include <array>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "codecs/array/blocks.h"

namespace tare::array {
namespace {

struct BlockClass {
  int family;
  int largest_sum;  ///< An encoder takes the first class of the family that reaches a block's sum.
  /// A hexadecimal digit for each group of nibbles that the family allows, of which the first
  /// nibble varies fastest.
  std::string_view lengths;
};

// clang-format off
#include "tables.inc"
// clang-format on

/// The lowest nibble of each family, and how many it has.
constexpr std::array<std::array<int, 2>, kFamilies> kAlphabets = {{{4, 3}, {3, 5}, {1, 9}, {0, 16}, {0, 16}}};

/// Calls use(symbol, code, length) with the canonical code of each symbol that has a length. Its
/// first bit is the lowest.
template <class Use>
void assign_codes(std::string_view lengths, const Use& use) {
  uint32_t next = 0;
  for (int length = 1; length <= kMaxCodeBits; ++length, next *= 2) {
    for (int symbol = 0; symbol < std::ssize(lengths); ++symbol) {
      if (lengths[symbol] != "0123456789ab"[length]) continue;
      uint32_t reversed = 0;
      for (int bit = 0; bit < length; ++bit) reversed = 2 * reversed + (next >> bit & 1);
      ++next;
      use(symbol, reversed, length);
    }
  }
}

/// Sets the entry for all bits that begin with a code.
template <class Entry, size_t kSize>
void spread(Entry (&table)[kSize], uint32_t code, int length, uint32_t entry) {
  for (; code < kSize; code += 1 << length) table[code] = static_cast<Entry>(entry);
}

void add_class(Codebook& book, int kind) {
  const BlockClass& block = kBlockClasses[kind];
  std::fill_n(book.class_of[block.family], block.largest_sum + 1, kind);
  assign_codes(kClassLengths[kind], [&](int next, uint32_t code, int length) {
    book.class_codes[kind][next] = code << 8 | length;
    spread(book.classes[kind], code, length, next << 8 | length);
  });
  const bool has_pairs = kind >= kFirstPairClass;
  assign_codes(block.lengths, [&](int symbol, uint32_t code, int length) {
    const auto [lowest, alphabet] = kAlphabets[block.family];
    uint32_t index = 0;
    uint32_t entry = length;
    for (int i = 0; i < (has_pairs ? 2 : 4); ++i, symbol /= alphabet) {
      const uint32_t nibble = lowest + symbol % alphabet;
      index |= has_pairs ? nibble << 4 * i : nibble % 4 << 2 * i;
      entry |= nibble << (8 * i + 4);
    }
    book.codes[kind][index] = code << 8 | length;
    book.masks[kind] |= (1 << length) - 1;
    if (has_pairs) return spread(book.pairs[kind - kFirstPairClass], code, length, entry);
    spread(book.quads[kind - kFirstQuadClass], code, length, entry);
  });
}

}  // namespace

const Codebook& codebook() {
  // It is never destroyed, since threads may still be at work when the process ends.
  static const Codebook* const book = [] {
    auto made = std::make_unique<Codebook>();
    for (int kind = kClasses - 1; kind >= 0; --kind) add_class(*made, kind);
    return made.release();
  }();
  return *book;
}

}  // namespace tare::array
