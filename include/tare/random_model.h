// Models with made-up weights, which show step times without a download.
#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

#include "tare/error.h"

namespace tare {

/// "llama-1b" (the shape of Llama 3.2 1B), "llama-8b" (that of Llama 3.1 8B) and "qwen3-30b-a3b".
TARE_API std::vector<std::string_view> random_model_shapes();

/// Writes config.json and model.safetensors into a new folder, which appears only when it is whole.
/// `shape` is one of random_model_shapes(), or the text of a config.json.
TARE_API void write_random_model(std::string_view shape, const std::filesystem::path& folder);

}  // namespace tare
