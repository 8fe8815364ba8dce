#include "formats/scaled/row.h"

namespace tare {

Encoding scaled_encoding(Encoding::Kind kind, int64_t columns, Encoding::Scaling scaling) {
  Encoding encoding{.kind = kind, .scaling = std::move(scaling)};
  encoding.row_bytes = ScaledRow(encoding, columns).bytes;
  return encoding;
}

float scaled_weight(Encoding::Kind kind, uint32_t code, float scale, int zero) {
  if (kind != Encoding::Kind::kFp8)
    return scale * static_cast<float>(static_cast<int>(code) - zero);
  // E4M3 has the fields of an F16 with a narrower exponent, whose bias is less by 8.
  const Float16 half{static_cast<uint16_t>((code & 0x80) << 8 | (code & 0x7f) << 7)};
  return scale * (widen(half) * 256);
}

void decode_scaled_row(const Encoding& encoding, std::span<const std::byte> row,
                       std::span<float> weights) {
  const ScaledRow parts(encoding, std::ssize(weights));
  const Encoding::Scaling& scaling = encoding.scaling;
  for (int group = 0, i = 0; group < parts.groups; ++group) {
    const float scale = parts.scale(row.data(), group);
    const int zero = parts.zero(row.data(), group);
    for (const int end = i + scaling.group_columns; i < end && i < std::ssize(weights); ++i) {
      weights[scaling.order.empty() ? i : scaling.order[i]] =
          scaled_weight(encoding.kind, parts.code(row.data(), i), scale, zero);
    }
  }
}

}  // namespace tare
