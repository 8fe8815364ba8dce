// The encodings of weights, by name. Each folder that CMakeLists.txt lists adds its own.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "core/tensor_source.h"

namespace tare {

/// All that code outside the kernels knows of an encoding.
struct WeightFormat {
  std::string_view name;
  int bits;  ///< Of a code.
  /// A row can be cut at multiples of so many columns. Zero: nowhere.
  int column_step;
  /// The plain decoder. Weights are exact in F32 unless their scales are F32 too.
  void (*decode_row)(const Encoding& encoding, std::span<const std::byte> row,
                     std::span<float> weights);
  /// A made-up matrix, which is computed as it is read.
  TensorSource (*random)(int rows, int columns);
  // Only the formats that converted models can hold have the rest.
  int64_t (*shared_bytes)(int64_t columns) = nullptr;
  /// Throws if `shared` is not valid.
  Encoding (*encoding)(int64_t columns, std::vector<uint8_t> shared) = nullptr;
};

std::span<const WeightFormat> weight_formats();

/// Null if there is none of that name.
const WeightFormat* find_format(std::string_view name);

/// Of an encoding that is not plain.
inline const WeightFormat& format_of(const Encoding& encoding) {
  return *find_format(encoding.format);
}

/// What a layout's type calls itself. One that holds several formats has name() in place of kName.
template <class Format>
std::string_view layout_name(const Format& format) {
  if constexpr (requires { Format::kName; }) {
    return Format::kName;
  } else {
    return format.name();
  }
}

/// Every weight of a matrix, whether it is plain or not.
std::vector<float> decode_rows(const TensorSource& source);

}  // namespace tare
