// The JSON header of a safetensors file.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "tare/dtype.h"

namespace tare {

struct SafetensorsHeader {
  static constexpr int64_t kMaxBytes = 100'000'000;  ///< The format's own limit.
  static constexpr int kMaxDimensions = 64;

  struct Entry {
    std::string name;
    DType dtype = DType::kF32;
    std::vector<int64_t> shape;
    /// The tensor's bytes, counted from the end of the header.
    int64_t begin = 0;
    int64_t end = 0;
  };

  std::vector<Entry> entries;  ///< In the order of their data.
  std::map<std::string, std::string> metadata;
};

/// Throws unless names are unique, sizes agree with shapes, and the tensors cover the `data_bytes`
/// after the header with no gap or overlap. `origin` names the file in messages.
SafetensorsHeader parse_safetensors_header(std::string_view text, int64_t data_bytes,
                                           std::string_view origin);

/// Padded to a multiple of 8 bytes.
std::string format_safetensors_header(const SafetensorsHeader& header);

}  // namespace tare
