// The tensors of a model folder, in one safetensors file or in shards.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "core/tensor_source.h"

namespace tare {

using TensorMap = std::map<std::string, TensorSource, std::less<>>;

struct Checkpoint {
  TensorMap tensors;
  std::vector<std::string> notes;             ///< Lines for the user.
  bool is_converted = false;                  ///< Whether `convert` wrote it.
  std::string_view settings = "config.json";  ///< What describes it, for messages.
};

/// Opens a safetensors file, or a folder. Of a folder it takes the tensors that
/// model.safetensors.index.json lists, or else model.safetensors, or else the only safetensors
/// file. An archive stands in for any file, and one of differences needs its `base`. Of a GGUF file
/// it takes the tensors as they are stored.
Checkpoint open_checkpoint(const std::filesystem::path& path,
                           const std::filesystem::path& base = {});

/// Whether a name that a model's file gives is relative, and never goes up.
bool stays_inside_folder(const std::string& name);

/// `file` if it is there, or else its archive if that is.
std::filesystem::path plain_or_packed(const std::filesystem::path& file);

/// Whether the folder has an index or a model.safetensors.
bool has_main_checkpoint(const std::filesystem::path& folder);

/// Throws if the folder's index lists a shard that is not there.
void require_listed_shards(const std::filesystem::path& folder);

}  // namespace tare
