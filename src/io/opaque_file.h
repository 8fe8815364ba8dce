// Files that an archive holds as plain bytes: PyTorch's and GGUF. They are only cut where their
// tensors lie, since those code best apart.
#pragma once

#include <optional>
#include <vector>

#include "io/byte_source.h"
#include "io/safetensors_header.h"

namespace tare {

/// In the file's order, and with no overlap. Nothing if it is neither a zip file nor GGUF.
std::optional<std::vector<ByteRange>> opaque_members(const ByteSource& file);

/// Tensors that cover the whole file: the members, each with the type as which a sample of it
/// codes best, and the bytes between them. A wrong guess costs only space.
SafetensorsHeader opaque_as_tensors(const ByteSource& file, const std::vector<ByteRange>& members);

}  // namespace tare
