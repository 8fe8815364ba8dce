// Element types of tensors.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "tare/error.h"

namespace tare {

/// Kernels compute with the first three. The others are only read from and written to files.
enum class DType : std::uint8_t {
  kF32,
  kF16,
  kBF16,
  kF64,
  kC64,
  kF8E4M3,
  kF8E5M2,
  kF8E4M3Fnuz,
  kF8E5M2Fnuz,
  kF8E8M0,
  kF6E2M3,
  kF6E3M2,
  kF4,
  kI64,
  kI32,
  kI16,
  kI8,
  kU64,
  kU32,
  kU16,
  kU8,
  kBool,
};

/// The type's name as safetensors spells it: "BF16".
TARE_API std::string_view name_of(DType dtype);

/// The type that safetensors calls `name`, if there is one.
TARE_API std::optional<DType> dtype_named(std::string_view name);

/// The size of one element in bits.
TARE_API int bits_of(DType dtype);

}  // namespace tare
