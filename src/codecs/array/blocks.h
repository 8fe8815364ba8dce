// The entropy code of a layer's nibbles, for host and device.
//
// Each block of 32 has a class, by the sum and the largest of its steps, and each class has a fixed
// Huffman code. So the code follows a field from its smooth parts to its rough ones, and no table
// is counted, stored or built. Four streams hold a quarter of each block, and are decoded side by
// side. A fifth holds the classes. Bits are read from the lowest of each byte up.
#pragma once

#include "codecs/array/tile.h"

namespace tare::array {

constexpr int kBlock = 32;
constexpr int kQuarters = 4;
constexpr int kStreams = kQuarters + 1;
constexpr int kMaxCodeBits = 11;
constexpr int kMaxClassBits = 8;

// Class 0 is a run of blocks without steps. Classes 1 and 2 list so many single steps, and 3 to 5
// list one to three nibbles. The codes of the next classes stand for four nibbles, and those of the
// rest for two.
constexpr int kFirstNibbleClass = 3;
constexpr int kFirstQuadClass = 6;
constexpr int kFirstPairClass = 10;
constexpr int kClasses = 28;
constexpr int kFamilies = 5;
constexpr int kMaxBlockSum = 10 * kBlock + 1;

struct Codebook {
  /// A code in the highest bits, and its length in the lowest byte.
  using Code = uint64_t;

  uint8_t class_of[kFamilies][kMaxBlockSum];
  Code class_codes[kClasses][kClasses];  ///< By the class before.
  Code codes[kClasses][256];             ///< By two nibbles, or by the low two bits of four.

  /// From the next bits of a stream to a class, above its length in the lowest byte.
  uint16_t classes[kClasses][1 << kMaxClassBits];
  /// From the next bits to symbols, in the high nibble of each byte, and the length in the lowest
  /// nibble. An entry is stored as it is, and its reader shifts the length away.
  uint32_t quads[kFirstPairClass - kFirstQuadClass][1 << kMaxCodeBits];
  uint16_t pairs[kClasses - kFirstPairClass][1 << kMaxCodeBits];
  uint32_t masks[kClasses];  ///< Of the bits that a class's longest code takes.
};

const Codebook& codebook();

/// What an encoder measures in a block.
struct BlockSteps {
  int sum;
  int moved;  ///< The values that take any.
  int width;  ///< 0 to 3, as none takes more than 1, 2 or 4, or some do.

  [[nodiscard]] TARE_HOST_DEVICE uint8_t choose_class(const Codebook& book) const {
    // The last family is for blocks that are rough only in part, as at a coast.
    const bool is_patchy = (moved <= 22) & (sum >= 3 * moved) & (width >= 2);
    const uint8_t coded = book.class_of[is_patchy ? kFamilies - 1 : width][sum];
    return (moved <= 3) & (width > 0) ? kFirstNibbleClass + moved - 1 : coded;
  }
};

/// The room that each stream needs while it is written.
TARE_HOST_DEVICE int stream_capacity(int values) {
  return round_up(ceil_div(values, kBlock) * 4 * kMaxCodeBits / 8 + 16, 16);
}

/// A layer as it is stored: its streams one after another, and at least 8 readable bytes.
struct StoredStreams {
  const uint8_t* data;
  uint32_t ends[kStreams];
};

namespace bits {

class Writer {
 public:
  Writer() = default;
  TARE_HOST_DEVICE explicit Writer(uint8_t* to) : next_(to) {}

  /// At most 56 bits. It may touch 8 bytes past them.
  TARE_HOST_DEVICE void put(uint64_t bits, uint32_t count) {
    held_bits_ |= bits << held_;
    held_ += count;
    memcpy(next_, &held_bits_, sizeof held_bits_);
    next_ += held_ / 8;
    held_bits_ >>= held_ & 56;
    held_ %= 8;
  }
  TARE_HOST_DEVICE void put(Codebook::Code code) { put(code >> (-code & 63), code & 255); }

  /// Puts the codes of `index(0)` to `index(kCount - 1)`.
  template <int kCount, class Index>
  TARE_HOST_DEVICE void put_codes(const Codebook::Code* codes, const Index& index) {
    uint64_t bits = 0;
    uint64_t lengths = 0;  // Only the lowest byte counts.
    TARE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const Codebook::Code code = codes[index(i)];
      bits = bits >> (code & 63) | code;
      lengths += code;
    }
    put(bits >> (-lengths & 63), lengths & 255);
  }

  /// Pads the last byte, and returns the end.
  TARE_HOST_DEVICE uint8_t* finish() {
    put(0, 7);
    return next_;
  }

 private:
  uint8_t* next_ = nullptr;
  uint64_t held_bits_ = 0;
  uint32_t held_ = 0;
};

/// At least 57 bits, from bit `position` on.
TARE_HOST_DEVICE uint64_t peek(const uint8_t* data, size_t position) {
  uint64_t word;
  memcpy(&word, data + position / 8, sizeof word);
  return word >> position % 8;
}

/// Of a number that is not zero.
TARE_HOST_DEVICE int lowest_one(uint64_t word) {
#ifdef __CUDA_ARCH__
  return __ffsll(word) - 1;
#else
  return __builtin_ctzll(word);
#endif
}

}  // namespace bits

constexpr uint64_t kEachByte = 0x0101010101010101;

/// A bit for each nibble of a block that is not kNoStep.
TARE_HOST_DEVICE uint32_t moved_in(const uint64_t* block) {
  uint32_t moved = 0;
  TARE_UNROLL
  for (int i = 0; i < kQuarters; ++i) {
    const uint64_t flags = ((block[i] ^ kNoStep * kEachByte) + 15 * kEachByte) >> 4 & kEachByte;
    moved |= static_cast<uint32_t>(flags * 0x0102040810204080 >> 56) << 8 * i;
  }
  return moved;
}

/// `nibbles` are whole blocks, a byte each. Stream i goes to `room + i * capacity`.
TARE_HOST_DEVICE void encode_blocks(const Codebook& book, const uint64_t* nibbles,
                                    const uint8_t* classes, int blocks, uint8_t* room, int capacity,
                                    uint32_t* sizes) {
  bits::Writer streams[kStreams];
  TARE_UNROLL
  for (int i = 0; i < kStreams; ++i) streams[i] = bits::Writer(room + i * capacity);
  bits::Writer& control = streams[kQuarters];
  for (int index = 0, before = kFirstQuadClass; index < blocks;) {
    const uint64_t* block = nibbles + index * kQuarters;
    const int kind = classes[index++];
    control.put(book.class_codes[before][kind]);
    before = kind;
    if (kind >= kFirstPairClass) {
      TARE_UNROLL
      for (int i = 0; i < kQuarters; ++i) {
        const uint64_t pairs = block[i] | block[i] >> 4;
        streams[i].put_codes<4>(book.codes[kind], [&](int at) { return pairs >> 16 * at & 255; });
      }
    } else if (kind >= kFirstQuadClass) {
      TARE_UNROLL
      for (int i = 0; i < kQuarters; ++i) {
        const uint64_t crumbs = block[i] & 3 * kEachByte;
        streams[i].put_codes<2>(book.codes[kind], [&](int at) {
          return static_cast<uint32_t>(crumbs >> 32 * at) * 0x01041040 >> 24;
        });
      }
    } else if (kind > 0) {
      for (uint32_t moved = moved_in(block); moved != 0; moved &= moved - 1) {
        const int at = bits::lowest_one(moved);
        const int nibble = reinterpret_cast<const uint8_t*>(block)[at];
        const bool is_single = kind < kFirstNibbleClass;
        control.put(at | (is_single ? nibble / 2 % 2 : nibble) << 5, is_single ? 6 : 9);
      }
    } else {
      // Elias's gamma code: a zero for each digit after the first, a one, and those digits.
      uint64_t run = 1;
      for (; index < blocks && classes[index] == 0; ++index) ++run;
      int digits = 0;
      while (run >> digits > 1) ++digits;
      control.put((2 * (run ^ uint64_t{1} << digits) + 1) << digits, 2 * digits + 1);
    }
  }
  TARE_UNROLL
  for (int i = 0; i < kStreams; ++i) {
    sizes[i] = static_cast<uint32_t>(streams[i].finish() - (room + i * capacity));
  }
}

/// Decodes a quarter of a block from each stream.
template <class Entry>
TARE_HOST_DEVICE void decode_quarters(const Entry* table, uint32_t mask, const uint8_t* data,
                                      size_t* positions, uint64_t* block) {
  constexpr int kCodes = 8 / sizeof(Entry);
  TARE_UNROLL
  for (int i = 0; i < kQuarters; ++i) {
    uint64_t ahead = bits::peek(data, positions[i]);
    TARE_UNROLL
    for (int code = 0; code < kCodes; ++code) {
      const Entry entry = table[ahead & mask];
      memcpy(reinterpret_cast<Entry*>(block + i) + code, &entry, sizeof entry);
      ahead >>= entry & 15;
      positions[i] += entry & 15;
    }
  }
}

/// Leaves each symbol in the high nibble of a byte. Returns whether the streams held just so many.
TARE_HOST_DEVICE bool decode_blocks(const Codebook& book, const StoredStreams& stored, int blocks,
                                    uint64_t* symbols) {
  const uint8_t* data = stored.data;
  const size_t limit = size_t{8} * stored.ends[kQuarters];
  size_t positions[kStreams];
  TARE_UNROLL
  for (int i = 0; i < kStreams; ++i) positions[i] = i == 0 ? 0 : size_t{8} * stored.ends[i - 1];
  size_t& control = positions[kQuarters];
  const uint64_t* end = symbols + blocks * kQuarters;
  for (uint32_t kind = kFirstQuadClass; symbols != end;) {
    if (positions[0] > limit || positions[1] > limit || positions[2] > limit ||
        positions[3] > limit || control > limit) {
      return false;
    }
    uint64_t ahead = bits::peek(data, control);
    const uint32_t entry = book.classes[kind][ahead % (1 << kMaxClassBits)];
    kind = entry >> 8;
    control += entry & 255;
    ahead >>= entry & 63;
    int64_t run = 1;
    if (kind >= kFirstPairClass) {
      decode_quarters(book.pairs[kind - kFirstPairClass], book.masks[kind], data, positions,
                      symbols);
    } else if (kind >= kFirstQuadClass) {
      decode_quarters(book.quads[kind - kFirstQuadClass], book.masks[kind], data, positions,
                      symbols);
    } else {
      if (kind == 0) {
        const int digits = bits::lowest_one(ahead | 1 << 20);
        run = static_cast<int64_t>((ahead >> (digits + 1)) % (1 << digits)) + (1 << digits);
        control += 2 * digits + 1;
        if (run * kQuarters > end - symbols) return false;
      }
      for (int64_t i = 0; i < run * kQuarters; ++i) symbols[i] = (kNoStep << 4) * kEachByte;
      const bool is_single = kind < kFirstNibbleClass;
      const int width = is_single ? 6 : 9;
      for (uint32_t left = is_single ? kind : kind - 2; left > 0; --left) {
        const uint64_t symbol = is_single ? ((kNoStep - 1) << 4) + (ahead & 32) : ahead >> 1;
        reinterpret_cast<uint8_t*>(symbols)[ahead % kBlock] = static_cast<uint8_t>(symbol);
        ahead >>= width;
        control += width;
      }
    }
    symbols += run * kQuarters;
  }
  bool is_whole = true;
  TARE_UNROLL
  for (int i = 0; i < kStreams; ++i) is_whole &= ceil_div(positions[i], 8) == stored.ends[i];
  return is_whole;
}

}  // namespace tare::array
