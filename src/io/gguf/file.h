// A GGUF model as it is stored: in one file or split over several, each plain or packed.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "io/checkpoint.h"
#include "io/config.h"
#include "io/gguf/header.h"

namespace tare::gguf {

struct File {
  Config metadata;
  TensorMap tensors;  ///< Under GGUF's names, as `tensor_at` gives them.
  std::map<std::string, std::vector<int64_t>> shapes;  ///< With the dimension of the experts.

  /// The first part alone.
  File(const ByteSource& part, const Header& header);
  void add(const ByteSource& part, const Header& header);
};

/// All parts of a split file, whose names end as in "-00001-of-00003.gguf", or else `path` alone.
std::vector<std::filesystem::path> parts_of(const std::filesystem::path& path);

/// `path` may be any of the parts.
File open(const std::filesystem::path& path);

}  // namespace tare::gguf
