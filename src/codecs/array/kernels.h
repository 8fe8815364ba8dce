// The kernels of error-bounded arrays. Every device writes the same bytes, and reads the same bits.
#pragma once

#include <array>
#include <functional>
#include <span>

#include "codecs/array/blocks.h"
#include "codecs/array/field.h"
#include "codecs/array/planner.h"
#include "device/kernel.h"

namespace tare::array {

/// The sets of streams that a tile may have: its mask's, and then each layer's.
constexpr int kMaxStreamSets = 1 + kMaxRungs;

using CodedStreams = std::array<std::span<const uint8_t>, kStreams>;

/// Takes a tile's number in the call, and what it became, which is on the host until this returns.
/// Several threads may call it at once.
using TileSink = std::function<void(int tile, const TilePlan&, std::span<const CodedStreams>)>;

struct StoredTile {
  Box box;  ///< It may reach past the field, which gets only its own part.
  TilePlan plan;
  int layers;  ///< Those that were read.
  StoredStreams streams[kMaxStreamSets];
};

}  // namespace tare::array

namespace tare {

// Fields are F32 or F64, in the device's memory. Each call returns when its work is done.

TARE_KERNEL(array::Range, find_range, const array::Field& field, const array::Specials& specials);
TARE_KERNEL(void, encode_tiles, const array::Field& field, std::span<const array::Box> tiles,
            const array::Goal& goal, const array::TileSink& sink);
/// The streams are on the host. Returns false if any is malformed.
TARE_KERNEL(bool, decode_tiles, std::span<const array::StoredTile> tiles,
            const array::Field& field);

/// Between a field of any type and one on the host, which for a download is packed. Several threads
/// may call these at once on the CPU.
TARE_KERNEL(void, download_field, const array::Field& from, const array::Field& to);
TARE_KERNEL(void, upload_field, const array::Field& from, const array::Field& to);

}  // namespace tare
