// The table of encodings, and their plain decoder.
#pragma once

#include <span>

#include "formats/binary/code.h"
#include "formats/integer/code.h"
#include "formats/scaled/row.h"

namespace tare {

/// Calls `use` with the Code of a kind that is neither plain nor scaled.
template <class Use>
decltype(auto) with_code(Encoding::Kind kind, const Use& use) {
  if (kind == Encoding::Kind::kInt8) return use(IntegerCode<8>{});
  if (kind == Encoding::Kind::kInt4) return use(IntegerCode<4>{});
  return use(BinaryCode{});
}

/// The encoding of a matrix with so many columns. Throws if `shared` is not valid for it.
Encoding make_encoding(Encoding::Kind kind, int64_t columns, std::vector<uint8_t> shared = {});

/// Writes the weights of one row, which are exact in F32 unless their scales are F32 too.
void decode_row(const Encoding& encoding, std::span<const std::byte> row, std::span<float> weights);

/// Every weight of a matrix, whether it is plain or not.
std::vector<float> decode_rows(const TensorSource& source);

}  // namespace tare
