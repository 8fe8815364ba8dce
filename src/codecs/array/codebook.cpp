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
constexpr std::array<BlockClass, kClasses> kBlockClasses = {{
    {0, 0, ""},
    {0, 1, ""},
    {0, 2, ""},
    {0, -1, ""},
    {0, -1, ""},
    {0, -1, ""},
    {0, 4, "aaaa8aaaaa9a949a9aaaaa8aaaaa8a959a8a858514848a8a958a8aaaaa8aaaaa9a949a8aaaaa7aaaa"},
    {0, 7, "a9aa7aaaaa8a858a8aaaaa7aaaa97a858a8a757514757a8a858a79aaaa7aaaaa8a848a7aaaaa7aa9a"},
    {0, 12, "88a969a8a979747979a8a969a8a878757878656424656978757868a8a969a8a979747978a8a968a88"},
    {0, 32, "578868878877757877878868878768757777656535656777756766878867878878656877878867865"},
    {1, 9, "9868986468641468636798579"},
    {1, 16, "9867985457641467545797679"},
    {1, 24, "8767875447642367434687668"},
    {1, 64, "5666664446643466443566655"},
    {2, 20, "aaaaaaaaaaaaa89aaaaaa979aaaaa964688aa87414668a9964688aaaa86899aaaa8689aaaaaa89aaa"},
    {2, 32, "aaaaaaaaaaa99889aaa9876788aa97545689a86424668a87544678a98656789aa886788aaaa98899a"},
    {2, 46, "aaaaaaaaaa9988889aa97666789a86545678976434567a86544678a87656678a98767778aa9878889"},
    {2, 128, "aaaa999aaa78878888a86766678a87656678976545566986655566986655566987766556a88866666"},
    {3, 40, "bbbbbbbbbbbbbbbbbbbbbabbbbbbbbbbbbba989aabbbbbbbbba986789aabbbbb"
             "bb985457899abbbbba86424678789aabbb9754578989abbbbba87677899abbbb"
             "bba987889a9abbbbbbba9899ababbbbbbbba87899aabbbbbbbbba89aabbbbbbb"
             "bbbba9abbbbbbbbbbbbbbabbbbbbbbbbbbbbbabbbbbbbbbbbbbbbbbbbbbbbbbb"},
    {3, 60, "bbbbbbbbbbbbbbbbbbbba9aaabbbbbbbbba988889aabbbbbbb987677899abbbb"
             "ba876566789abbbbb986534567789abbba8754567789aabbba8765667889abbb"
             "ba9876777889abbbbba98778899abbbbbba99788899abbbbbbbaa8999aabbbbb"
             "bbbbb9aaaabbbbbbbbbbbaabbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb"},
    {3, 80, "bbbbbbbbbbbbbbbbbbbba999aaabbbbbbb998788899abbbbba9877778899abbb"
             "ba8766677889abbbb9766555667789abb9876556667889abb9877566677899ab"
             "b9887666677899abba98866777889aabba99877778899abbbba997888899aabb"
             "bbbaa889999aabbbbbbbb9999aaabbbbbbbbbaaaaabbbbbbbbbbbbbbbbbbbbbb"},
    {3, 104, "bbbbbbbbbbbbbbbbbbbbb999aaabbbbbbbaa9888999aabbbbba987788899aabb"
             "ba9887778899aabbb98775666677788bb98775666677788bb98876666677889b"
             "ba9886666777889bba9886667777889bba9997777778899bbba997777788899b"
             "bbaaa778888899abbbbaa888888999abbbbbb8899999aaabbbbbbbbbbbbbbbbb"},
    {3, 128, "bbbbbbbbbbbbbbbbbbbbbaaaabbbbbbbbbbbb999aaaabbbbbbbba999999aaabb"
             "bbbaa889999aaaabba9986666677777bba9986666677777bba9996666777777b"
             "baa996667777778bbba996677777778bbba996777777788bbbaaa7777777788b"
             "bbaaa7777777888bbbbaa7777788888bbbbba7778888888bbbbbbbbbbbbbbbbb"},
    {3, 320, "bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbaaaaabaabbbbbbbbaaaaaaaaabb"
             "bbbbbaaaaaaaaaabbbaaa6777777777bbbaaa7777777777bbbaaa7777777777b"
             "bbaaa7777667777bbbaaa7776667777bbbbaa7776666677bbbaaa7777766777b"
             "bbaaa7777767677bbbbaa7777777777bbbbba7777777777bbbbbbbbbbbbbbbbb"},
    {4, 28, "bbbbbbbbbbbbbbbbbbbbbabbbbbbbbbbbbbbb8bbbbbbbbbbbbbbb8abbbbbbbbb"
             "bbbba79aaaaabbbbba8871566666777bbbba9589899999abbbbba69999999aab"
             "bbbba6898999aaabbbbba6999999aabbbbbba699999aaabbbbbba69999a9aabb"
             "bbbba799aaaaabbbbbbbb79aaaaabbbbbbbbb7aaabbbbbbbbbbbbbbbbbbbbbbb"},
    {4, 52, "bbbbbbbbbbbbbbbbbbbbbabbbbbbbbbbbbbbb9bbbbbbbbbbbbbbb8aaabbbbbbb"
             "bbbb9799aaaabbabba9871666667776bbbba96888999999bbbba9688999999ab"
             "bbbaa689899999abbbbba69998999aabbbbba69999999aabbbbba7999999aaab"
             "bbbbb799999a9aabbbbba7999aaaaaabbbbba69aaaaaaaabbbbbbbbbbbbbbbbb"},
    {4, 84, "bbbbbbbbbbbbbbbbbbbbbabbbbbbbbbbbbbbb8aaaaabbbbbbbba97999aaabbbb"
             "bbb98689999aaaabb98762566666777bbba985777788889bbba986777888889b"
             "bba996777888889bbbaa96788888899bbbaa96888888899bbbbaa6888888899b"
             "bbbba7888888999bbbbba7888999999bbbbba7999999999bbbbbbbbbbbbbbbbb"},
    {4, 320, "bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbabbbbbbbbbbbbbbb9aabbbbbbbb"
             "bbbba8aaaabbbbbbbba982666666666bbbbaa6888788888bbbbaa6888788888b"
             "bbbba6887888888bbbbba6778778888bbbbbb6888777888bbbbbb6887877888b"
             "bbbbb6888888788bbbbbb6888888878bbbbba6888888888bbbbbbbbbbbbbbbbb"},
}};

/// The lengths of the codes of the classes, after each class.
constexpr std::array<std::string_view, kClasses> kClassLengths = {
    "0135553578688868887888886788", "1247774688788878888888888888", "2237663468568867887888888888",
    "2343445688688848885888884578", "2444444678578848884888884468", "3454344578568837884788884468",
    "3337662357557857886888888888", "4438763335446845885788888888", "5558883334434845884788888888",
    "5567785433533544784688888888", "4447653347346835885888888888", "5558774434434734684688888888",
    "7778886544533533573578888888", "6888788655753352364468888888", "5556555457445824683588886788",
    "7778876666644632473367888888", "7888888877855543343246888888", "7788888877866663334235788778",
    "6778666667555833582356886568", "8888888878867854463224688758", "8888888888888886665222478858",
    "8888888888888888887422248857", "7888888888888888887542228755", "8888888888888888888863218867",
    "4665437888788856883788883247", "5785448888888857883566683236", "7887668888888877884443464324",
    "7888878888888888886553335423",
};
// clang-format on

/// The lowest nibble of each family, and how many it has.
constexpr std::array<std::array<int, 2>, kFamilies> kAlphabets = {
    {{4, 3}, {3, 5}, {1, 9}, {0, 16}, {0, 16}}};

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
    book.class_codes[kind][next] = uint64_t{code} << (64 - length) | length;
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
    book.codes[kind][index] = uint64_t{code} << (64 - length) | length;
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
