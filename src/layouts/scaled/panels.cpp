#include "layouts/scaled/panels.h"

#include <cstring>

namespace tare {

ScaledPlanes::ScaledPlanes(const TensorSource& source, ThreadPool& pool, HostArena& arena)
    : shape_(source, kGroupColumns),
      encoding_(source.encoding),
      row_(encoding_, shape_.columns),
      codes_(arena, kPlanes, shape_.panels() * row_.scales * (kPanelRows / kPlanes)),
      records_(arena.allocate(int64_t{shape_.panels()} * row_.groups * record_bytes())) {
  std::vector<std::vector<std::byte>> staging(pool.threads());
  pool.run(shape_.panels(), [&](int panel, int worker) {
    std::vector<std::byte>& rows = staging[worker];
    rows.resize(shape_.rows_in(panel) * row_.bytes);
    source.read(row_.bytes * kPanelRows * panel, rows);
    rows.resize(kPanelRows * row_.bytes);
    write_panel(panel, rows.data());
  });
}

void ScaledPlanes::write_panel(int panel, const std::byte* rows) {
  const int64_t stride = row_.bytes;
  const auto gather = [&]<class Unit>(Unit* to, int64_t offset) {
    for (int row = 0; row < kPanelRows; ++row) {
      std::memcpy(to + row, rows + row * stride + offset, sizeof(Unit));
    }
  };
  if (encoding_.format == formats::kFp8) {
    for (int64_t i = 0; i < row_.scales / 2; ++i) gather(unit<uint16_t>(panel, i), 2 * i);
  } else {
    for (int64_t i = 0, bits = row_.bits; i < row_.scales / 4; ++i) {
      const std::span words(unit<uint32_t>(panel, i), kPanelRows);
      gather(words.data(), 4 * i);
      for (uint32_t& word : words) word = pair_codes(word, static_cast<int>(bits));
    }
  }
  for (int group = 0; group < row_.groups; ++group) {
    with_type(row_.scale_type, [&]<class T>(T) {
      auto* scales = reinterpret_cast<T*>(record(panel, group));
      gather(scales, row_.scales + int64_t{group} * row_.scale_bytes);
      if (!scaling().has_zeros) return;
      gather(reinterpret_cast<uint8_t*>(scales + kPanelRows), row_.zeros + group);
    });
  }
}

void ScaledPlanes::decode_panel(int panel, std::span<float> rows) const {
  const int bits = row_.bits;
  const auto code_at = [&](int row, int column) -> uint32_t {
    if (encoding_.format == formats::kFp8) {
      return unit<uint16_t>(panel, column / 2)[row] >> column % 2 * 8 & 0xff;
    }
    const int shift = column % (32 / bits) / 2 * bits + column % 2 * 16;
    return unit<uint32_t>(panel, column / (32 / bits))[row] >> shift & ((1 << bits) - 1);
  };
  with_type(row_.scale_type, [&]<class T>(T) {
    for (int column = 0; column < shape_.padded_columns(); ++column) {
      const auto* scales = reinterpret_cast<T*>(record(panel, column / scaling().group_columns));
      const auto* zeros = reinterpret_cast<const uint8_t*>(scales + kPanelRows);
      for (int row = 0; row < kPanelRows; ++row) {
        rows[int64_t{row} * shape_.padded_columns() + column] =
            scaled_weight(encoding_.format, code_at(row, column), widen(scales[row]),
                          scaling().has_zeros ? zeros[row] : 1 << (bits - 1));
      }
    }
  });
}

}  // namespace tare
