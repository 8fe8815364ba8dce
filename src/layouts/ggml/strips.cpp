#include "layouts/ggml/strips.h"

#include <algorithm>
#include <cstring>

#include "layouts/groups.h"

namespace tare::ggml {
namespace {

/// Signed bytes are held as unsigned ones, with this added.
constexpr int kMiddleByte = 128;

int zero_of(const Integers& integers) { return integers.bits() == 8 ? kMiddleByte : integers.zero; }

template <class T>
T read_as(const uint8_t* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
void add_bits(std::byte* to, T bits) {
  bits |= read_as<T>(reinterpret_cast<const uint8_t*>(to));
  std::memcpy(to, &bits, sizeof bits);
}

/// A field of four neighbouring codes, a byte each.
uint32_t quad_at(const Field& field, const uint8_t* block, Bits first) {
  if (field.run == 1) return (block[first.byte] >> first.shift & 15) * 0x00204081 & 0x01010101;
  const auto word = read_as<uint32_t>(block + first.byte);
  if (field.width == 8) return word ^ 0x01010101U * kMiddleByte;
  return word >> first.shift & 0x01010101 * ((1 << field.width) - 1);
}

/// The 16 bits of one of a block's groups.
uint16_t group_bits(const Type& type, const uint8_t* block, int group) {
  if (type.has_exponent()) return narrow<BFloat16>(run_scale(type, block, 0).scale).bits;
  if (!type.has_multipliers()) return read_as<uint16_t>(block + type.scale_at);
  const int runs = kGroupColumns / type.run_columns;
  const int width = type.multipliers.bits();
  int bits = 0;
  for (int run = (group + 1) * runs - 1; run >= group * runs; --run) {
    if (type.has_min())
      bits = bits << width | bits_at(block, type.multiplier_at(type.runs() + run));
    bits =
        bits << width | (bits_at(block, type.multiplier_at(run)) ^ (width == 8 ? kMiddleByte : 0));
  }
  return static_cast<uint16_t>(bits);
}

/// Writes one row's share of a strip, which was zeros. `quads` has the place of each in a block.
void write_strip_row(const Type& type, const StripForm& form, std::span<const Place> quads, int row,
                     const uint8_t* block, std::byte* strip) {
  const int groups = type.block_columns / kGroupColumns;
  const auto& [low, high, zero] = type.codes;
  for (int64_t group = 0; group < form.shape.columns / kGroupColumns; ++group) {
    const auto in_block = static_cast<int>(group % groups);
    const auto fragment = static_cast<int>(row / 16 * 4 + group % 2 * 2 + row / 8 % 2);
    std::byte* tile = strip + group / 2 * form.tile_bytes;
    for (int quad = 0; quad < 8; ++quad) {
      const Place& place = quads[in_block * 8 + quad];
      const auto write = [&](const Field& field, Bits bits, int first_word) {
        const int bit = (2 * fragment + quad % 2) * field.width;
        const int word = first_word + bit / 8;
        add_bits(tile + (word / 2 * kPieceBytes + (row % 8 * 4 + quad / 2) * 8 + word % 2 * 4),
                 quad_at(field, block, bits) << bit % 8);
      };
      write(low, place.low, 0);
      if (high.width > 0) write(high, place.high, 2 * low.width);
    }
    add_bits(tile + (form.bits * kPieceBytes + (row % 8 * 8 + fragment) * 2),
             group_bits(type, block, in_block));
    if (form.has_records && in_block == 0) {
      std::byte* record = strip + form.records + (group / 2 >> form.record_shift) * kRecordBytes +
                          int64_t{4} * (row % 8 * 4 + row / 8);
      if (type.has_multipliers()) std::memcpy(record, block + type.scale_at, 2);
      if (type.has_min())
        std::memcpy(record + (type.has_multipliers() ? 2 : group % 2 * 2), block + type.min_at, 2);
    }
    if (in_block == groups - 1) block += type.block_bytes;
  }
}

}  // namespace

StripForm::StripForm(const Type& type, const TensorSource& source)
    : shape{static_cast<int>(source.shape[0]), static_cast<int>(source.shape[1])},
      bits(type.codes.bits()),
      has_table(type.has_table()),
      zero(has_table ? kMiddleByte : zero_of(type.codes)),
      has_exponent(type.has_exponent()),
      multiplier_bits(type.multipliers.bits()),
      multiplier_zero(zero_of(type.multipliers)),
      second_run_shift(
          type.run_columns == kGroupColumns ? 0 : multiplier_bits * (type.has_min() ? 2 : 1)),
      has_records(type.has_multipliers() || type.has_min()),
      record_shift(type.has_multipliers() ? 2 : 0),
      tile_bytes(bits * kPieceBytes + kRecordBytes),
      records(int64_t{shape.across()} * tile_bytes),
      bytes(records + (has_records ? int64_t{shape.across() >> record_shift} * kRecordBytes : 0)) {
  for (int code = 0; code < 16; ++code) {
    table[code / 4] |= static_cast<uint32_t>(type.levels[code] + kMiddleByte) << code % 4 * 8;
  }
}

TensorSource strips_of(const Type& type, const TensorSource& source) {
  const StripForm form(type, source);
  std::vector<Place> quads(type.block_columns / 4);
  for (int quad = 0; quad < std::ssize(quads); ++quad) quads[quad] = type.codes.at(4 * quad);
  const auto read = [&type, form, quads, source](int64_t offset, std::span<std::byte> into) {
    std::ranges::fill(into, std::byte{0});
    const int64_t row_bytes = source.encoding.row_bytes;
    std::vector<uint8_t> rows;
    for (int64_t at = 0; at < std::ssize(into); at += form.bytes) {
      const int64_t first = (offset + at) / form.bytes * kTileRows;
      const auto count = static_cast<int>(std::min<int64_t>(kTileRows, form.shape.rows - first));
      rows.resize(count * row_bytes);
      source.read(first * row_bytes, std::as_writable_bytes(std::span(rows)));
      for (int row = 0; row < count; ++row) {
        write_strip_row(type, form, quads, row, &rows[row * row_bytes], &into[at]);
      }
    }
  };
  return {source.name, DType::kU8, {form.shape.strips(), form.bytes}, read};
}

}  // namespace tare::ggml
