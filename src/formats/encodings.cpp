#include "formats/encodings.h"

#include <algorithm>

#include "core/error.h"

namespace tare {

Encoding make_encoding(Encoding::Kind kind, int64_t columns, std::vector<uint8_t> shared) {
  return with_code(kind, [&]<class Code>(Code) {
    if (std::ssize(shared) != Code::shared_bytes(columns)) {
      fail("a {} matrix of {} columns has {} shared bytes; expected {}", Code::kName, columns,
           shared.size(), Code::shared_bytes(columns));
    }
    if constexpr (std::is_same_v<Code, BinaryCode>) {
      if (std::ranges::max(std::span(shared).first(2 * Code::kBands)) > Code::kMaxMagnitude ||
          std::ranges::max(std::span(shared).last(columns)) > 1) {
        fail("a binary matrix has a magnitude above {}, or a salience above 1",
             Code::kMaxMagnitude);
      }
    }
    return Encoding{kind, ceil_div(columns, kGroupColumns) * group_bytes(Code::kBits),
                    std::move(shared)};
  });
}

void decode_row(const Encoding& encoding, std::span<const std::byte> row,
                std::span<float> weights) {
  if (encoding.is_scaled()) return decode_scaled_row(encoding, row, weights);
  with_code(encoding.kind, [&]<class Code>(Code) {
    for (int column = 0; column < std::ssize(weights); ++column) {
      const auto* group =
          reinterpret_cast<const uint8_t*>(&row[column / kGroupColumns * group_bytes(Code::kBits)]);
      const uint32_t code = code_in_group<Code::kBits>(group, column % kGroupColumns);
      weights[column] = widen(scale_in_group(group)) *
                        static_cast<float>(Code::level(encoding.shared.data(), column, code));
    }
  });
}

std::vector<float> decode_rows(const TensorSource& source) {
  if (source.encoding.is_plain()) return read_floats(source);
  std::vector<float> weights(source.elements());
  std::vector<std::byte> row(source.encoding.row_bytes);
  for (int64_t i = 0; i < source.shape[0]; ++i) {
    source.read(i * source.encoding.row_bytes, row);
    decode_row(source.encoding, row,
               std::span(weights).subspan(i * source.shape[1], source.shape[1]));
  }
  return weights;
}

}  // namespace tare
