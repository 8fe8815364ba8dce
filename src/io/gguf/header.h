// The header of a GGUF file, of version 2 or 3: its metadata, and where its tensors lie.
#pragma once

#include <cstdint>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "core/tensor_source.h"
#include "io/byte_source.h"

namespace tare::gguf {

struct Header {
  static constexpr int64_t kMaxBytes = 1 << 28;
  static constexpr int64_t kMaxKeys = 1 << 16;
  static constexpr int64_t kMaxValues = 1 << 23;  ///< In all arrays. Gemma 4 has 1.3 million.
  static constexpr int64_t kMaxTensors = 1 << 16;

  struct Entry {
    std::string name;
    uint32_t type = 0;
    std::vector<int64_t> shape;  ///< Row-major, which is the reverse of the file's order.
    /// Where its bytes lie. One of a type that Tare lacks is taken to reach the next tensor.
    ByteRange bytes;
  };

  std::shared_ptr<const nlohmann::json> metadata;  ///< An object. Its strings may not be UTF-8.
  std::vector<Entry> entries;                      ///< In the order of their data.
};

/// Whether it begins as a GGUF file does.
bool has_magic(const ByteSource& file);

/// Throws unless keys and names are unique, and the tensors lie inside the file with no overlap.
Header read_header(const ByteSource& file);

/// Throws if Tare lacks its type. A quantised stack of matrices is one matrix of all their rows.
TensorSource tensor_at(const ByteSource& file, const Header::Entry& entry);

}  // namespace tare::gguf
