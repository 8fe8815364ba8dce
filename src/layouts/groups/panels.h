// int8, int4 and binary weights, for the CPU. A group of a row is kBits words, and a scale.
#pragma once

#include <cstring>
#include <string_view>

#include "core/thread_pool.h"
#include "core/words.h"
#include "layouts/groups.h"
#include "layouts/quads.h"

namespace tare {

template <class Code>
class GroupPanels {
 public:
  using Element = BFloat16;
  static constexpr std::string_view kName = Code::kName;
  static constexpr int kBits = Code::kBits;

  GroupPanels(const TensorSource& source, ThreadPool& pool, HostArena& arena, int band_rows)
      : shape_(source, kGroupColumns),
        words_(arena, shape_.panels(), groups() * kBits, band_rows),
        scales_(arena.allocate(shape_.padded_elements() / kGroupColumns * 2)),
        shared_(source.encoding.shared) {
    shared_.resize(Code::shared_bytes(shape_.padded_columns()));
    const int64_t row_bytes = source.encoding.row_bytes;
    std::vector<std::vector<uint8_t>> staging(pool.threads());
    pool.run(shape_.panels(), [&](int panel, int worker) {
      std::vector<uint8_t>& rows = staging[worker];
      rows.resize(shape_.rows_in(panel) * row_bytes);
      source.read(row_bytes * kPanelRows * panel, std::as_writable_bytes(std::span(rows)));
      for (int group = 0; group < groups(); ++group) {
        for (int row = 0; row < shape_.rows_in(panel); ++row) {
          const uint8_t* stored = &rows[row * row_bytes + group * group_bytes(kBits)];
          const auto packed = Words<kBits>::of(
              [&](int slot) { return code_in_group<kBits>(stored, column_in(slot)); });
          for (int word = 0; word < kBits; ++word)
            *words_.at(panel, group * kBits + word, row) = packed.words[word];
          scales(panel, group)[row] = scale_in_group(stored);
        }
      }
    });
  }

  [[nodiscard]] const PanelShape& shape() const { return shape_; }
  [[nodiscard]] int64_t bytes() const {
    return words_.bytes() + scales_.bytes() + std::ssize(shared_);
  }
  [[nodiscard]] const uint8_t* shared() const { return shared_.data(); }
  [[nodiscard]] const WordPanels& words() const { return words_; }
  [[nodiscard]] BFloat16* scales(int panel, int group) const {
    return scales_.as<BFloat16>() + (int64_t{panel} * groups() + group) * kPanelRows;
  }

  /// The plain decoder: fills [kPanelRows][padded_columns], rounding to BF16.
  void decode_panel(int panel, std::span<BFloat16> rows) const {
    for (int row = 0; row < kPanelRows; ++row) {
      for (int group = 0; group < groups(); ++group) {
        Words<kBits> packed{};
        for (int word = 0; word < kBits; ++word)
          packed.words[word] = *words_.at(panel, group * kBits + word, row);
        for (int slot = 0; slot < kGroupColumns; ++slot) {
          const int column = group * kGroupColumns + column_in(slot);
          const int level = Code::level(shared(), column, packed.code_in(slot));
          rows[row * shape_.padded_columns() + column] =
              narrow<BFloat16>(widen(scales(panel, group)[row]) * static_cast<float>(level));
        }
      }
    }
  }

 private:
  /// A word of nibbles has one quad in the low halves of its bytes, and the next in the high ones.
  static constexpr int column_in(int slot) {
    return kBits == 8 ? slot : slot / 8 * 8 + slot % 2 * 4 + slot % 8 / 2;
  }

  [[nodiscard]] int groups() const { return shape_.padded_columns() / kGroupColumns; }

  PanelShape shape_;
  WordPanels words_;
  Buffer scales_;
  std::vector<uint8_t> shared_;
};

}  // namespace tare
