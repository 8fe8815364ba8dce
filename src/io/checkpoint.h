// The tensors of a model folder, in one safetensors file or in shards.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "core/tensor_source.h"

namespace tare {

struct Checkpoint {
  std::map<std::string, TensorSource, std::less<>> tensors;
  std::vector<std::string> notes;  ///< Lines for the user.
};

/// Opens a safetensors file, or a folder. Of a folder it takes the tensors that
/// model.safetensors.index.json lists, or else model.safetensors, or else the only safetensors
/// file.
Checkpoint open_checkpoint(const std::filesystem::path& path);

}  // namespace tare
