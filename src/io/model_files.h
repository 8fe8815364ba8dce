// Which files of a folder are a model's own, going by their names.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "core/files/tree.h"

namespace tare {

constexpr const char* kTemplateFolder = "additional_chat_templates";

/// `x.safetensors`, and not the `._x.safetensors` in which macOS leaves its attributes.
bool names_safetensors(const std::filesystem::path& file);
/// `x.safetensors.tare`.
bool names_safetensors_archive(const std::filesystem::path& file);
/// With an ending that `torch.save` is commonly given.
bool names_torch_file(const std::filesystem::path& file);
bool names_gguf(const std::filesystem::path& file);
/// Whether Tare or transformers would read it as weights, or as what rules them: a setting, a
/// tokenizer, a template or a trainer's state.
bool names_model_file(const std::filesystem::path& file);

/// Links stay links, but for those that bring the model's own files from elsewhere, as all do in a
/// Hugging Face cache. Adds a note for any other link that leads out of the folder.
Tree list_model(const std::filesystem::path& root, std::vector<std::string>& notes);

}  // namespace tare
