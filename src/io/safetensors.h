// Safetensors files: the header's size in 8 little-endian bytes, the header, and the tensors' data.
#pragma once

#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "core/tensor_source.h"

namespace tare {

/// Reads and checks the header alone. The tensors, in the file's order, keep the file open.
std::vector<TensorSource> open_safetensors(const std::filesystem::path& path);

/// Streams the tensors, in their order, into a new file that appears only when it is whole.
void write_safetensors(const std::filesystem::path& path, std::span<const TensorSource> tensors,
                       const std::map<std::string, std::string>& metadata = {});

}  // namespace tare
