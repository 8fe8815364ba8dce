// int8 and int4: evenly spaced levels. A scale may be negative, which lets a group put the one
// level that has no opposite on the side of its largest weight.
#pragma once

#include <string_view>

#include "core/tensor_source.h"
#include "formats/groups.h"

namespace tare {

template <int Bits>
struct IntegerCode {
  static constexpr auto kKind = Bits == 8 ? Encoding::Kind::kInt8 : Encoding::Kind::kInt4;
  static constexpr std::string_view kName = Bits == 8 ? "int8" : "int4";
  static constexpr int kBits = Bits;
  /// The code of level zero. Levels run from -kZero to kZero - 1.
  static constexpr int kZero = 1 << (Bits - 1);

  static constexpr int64_t shared_bytes(int64_t /*columns*/) { return 0; }

  static constexpr int level(const uint8_t* /*shared*/, int /*column*/, uint32_t code) {
    return static_cast<int>(code) - kZero;
  }
};

}  // namespace tare
