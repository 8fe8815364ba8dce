// A tile as it is stored: a chunk for each rung. docs/formats/array.md specifies the bytes.
#pragma once

#include "codecs/archive/chunk.h"
#include "codecs/array/index.h"
#include "codecs/array/kernels.h"

namespace tare::array {

/// Sealed, or empty for a rung that adds nothing.
using TileChunks = std::vector<ByteVector>;

TileChunks format_tile(const Entry& entry, const TileShape& shape, const TilePlan& plan,
                       std::span<const CodedStreams> streams);

/// Checks the chunks of the first rungs, into which the result points. Its box is left to be set.
StoredTile parse_tile(const Entry& entry, const TileShape& shape,
                      std::span<const ConstBytes> chunks);

// A tile that loses nothing is coded as an archive's tensors are. The values are packed.

TileChunks format_exact_tile(const Entry& entry, ConstBytes values, archive::ChunkCoder& coder);
/// From a first chunk that `parse_tile` has checked.
void decode_exact_tile(ConstBytes chunk, archive::Bytes values, archive::ChunkCoder& coder);

}  // namespace tare::array
