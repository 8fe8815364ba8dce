#include "formats/random_matrix.h"

#include <cstring>

#include "formats/encodings.h"

namespace tare {

TensorSource random_encoded(Encoding::Kind kind, int rows, int columns) {
  std::vector<uint8_t> shared;
  if (kind == Encoding::Kind::kBinary) {
    shared = {0, 5, 9, 16, 0, 3, 22, BinaryCode::kMaxMagnitude};
    for (int column = 0; column < columns; ++column)
      shared.push_back(mix_bits(column) % 8 == 0 ? 1 : 0);
  }
  const size_t step = with_code(kind, [](auto code) { return group_bytes(decltype(code)::kBits); });
  const auto read = [step](int64_t offset, std::span<std::byte> into) {
    uint64_t bits = 0;
    for (size_t group = 0; group < into.size(); group += step) {
      for (size_t i = 0; i < step; ++i, bits >>= 8) {
        if (i % 8 == 0) bits = mix_bits(offset + group + i);
        into[group + i] = static_cast<std::byte>(bits);
      }
      into[group + 1] =
          (into[group + 1] & std::byte{0x80}) | std::byte{0x3a};  // A scale near 0.001.
    }
  };
  return {"random codes",
          DType::kBF16,
          {rows, columns},
          read,
          make_encoding(kind, columns, std::move(shared))};
}

/// Nearly normal, and scaled as a quantiser would: the largest, at 3.5 deviations, is 448.
static uint64_t fp8_weight(uint64_t bits) {
  int sum = 0;
  for (int part = 0; part < 4; ++part) sum += static_cast<int16_t>(bits >> 16 * part);
  const uint16_t half = narrow<Float16>(static_cast<float>(sum) * (1.75F / (1 << 17))).bits;
  return (half >> 8 & 0x80) | (half >> 7 & 0x7f);
}

TensorSource random_scaled(Encoding encoding, DType dtype, int rows, int columns) {
  const ScaledRow parts(encoding, columns);
  const bool is_float = encoding.kind == Encoding::Kind::kFp8;
  const auto write_row = [parts, is_float](int64_t seed, std::byte* row) {
    for (int64_t i = 0; i < parts.scales; ++i) {
      const uint64_t bits = mix_bits(seed + i);
      row[i] = static_cast<std::byte>(!is_float   ? bits
                                      : seed == 0 ? i % 127 | (bits & 128)
                                                  : fp8_weight(bits));
    }
    for (int64_t group = 0; group < parts.groups; ++group) {
      const uint64_t bits = mix_bits(seed + parts.scales + group);
      with_type(parts.scale_type, [&]<class T>(T scale) {
        scale = narrow<T>(static_cast<float>(static_cast<int32_t>(bits)) * 1e-12F);
        std::memcpy(row + parts.scales + group * parts.scale_bytes, &scale, sizeof scale);
      });
      if (parts.bytes == parts.zeros) continue;
      row[parts.zeros + group] = static_cast<std::byte>(bits >> (64 - parts.bits));
    }
  };
  const auto read = [write_row, step = parts.bytes](int64_t offset, std::span<std::byte> into) {
    for (int64_t at = 0; at < std::ssize(into); at += step) write_row(offset + at, &into[at]);
  };
  return {"random codes", dtype, {rows, columns}, read, std::move(encoding)};
}

TensorSource pruned_at_random(TensorSource source, double zeros) {
  source.zeros_are_alike = true;
  source.read = [read = std::move(source.read), zeros](int64_t offset, std::span<std::byte> into) {
    read(offset, into);
    for (size_t i = 0; i < into.size(); i += 2) {
      if (static_cast<double>(mix_bits(offset + i) >> 40) >= zeros * 0x1p24) continue;
      into[i] = std::byte{0};
      into[i + 1] &= std::byte{0x80};  // Multiplying by a mask keeps the sign.
    }
  };
  return source;
}

}  // namespace tare
