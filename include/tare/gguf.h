// What a program needs of a GGUF file besides running it: above all, its tokenizer.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "tare/error.h"

namespace tare {

/// Whether it is a GGUF file or an archive of one, by its name or its first bytes.
TARE_API bool is_gguf(const std::filesystem::path& path);

/// The metadata whose keys begin with `prefix`, as a JSON object whose keys lack it.
TARE_API std::string gguf_metadata(const std::filesystem::path& path, std::string_view prefix = "");

}  // namespace tare
