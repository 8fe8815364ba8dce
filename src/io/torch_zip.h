// PyTorch's files are zip files, with each tensor's bytes as an uncompressed member. Tare finds
// where those lie, and never reads the pickle that describes them.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "io/byte_source.h"

namespace tare {

/// The uncompressed members that are large enough to code apart, in the file's order, and with no
/// overlap. Nothing if the file is not a zip file.
std::optional<std::vector<ByteRange>> large_zip_members(const ByteSource& file);

}  // namespace tare
