// Safetensors files: the header's size in 8 little-endian bytes, the header, and the tensors' data.
#pragma once

#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "core/tensor_source.h"
#include "io/byte_source.h"
#include "io/safetensors_header.h"

namespace tare {

struct SafetensorsLayout {
  static constexpr int64_t kPrefixBytes = sizeof(uint64_t);

  std::string text;  ///< The header as the file has it.
  SafetensorsHeader header;

  [[nodiscard]] int64_t data_start() const { return kPrefixBytes + std::ssize(text); }
  /// The file's bytes before the data.
  [[nodiscard]] std::string start() const;
};

/// Reads and checks the header alone.
SafetensorsLayout read_safetensors_layout(const ByteSource& file);

/// The tensors, in the file's order, keep the file open.
std::vector<TensorSource> tensors_of(ByteSource file, const SafetensorsLayout& layout);

/// The bytes of a file of these plain tensors. One is read only when its bytes are.
ByteSource safetensors_file(std::vector<TensorSource> tensors,
                            std::map<std::string, std::string> metadata);

/// Streams the tensors, in their order, into a new file that appears only when it is whole.
void write_safetensors(const std::filesystem::path& path, std::span<const TensorSource> tensors,
                       const std::map<std::string, std::string>& metadata = {});

}  // namespace tare
