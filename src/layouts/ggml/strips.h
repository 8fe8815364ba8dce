// ggml's blocks as a GPU holds them, laid out by the host. All types take one form, which differs
// only in numbers, so that they share one set of kernels.
//
// A strip is its tiles, and then the records of their blocks.
// - A tile is its codes, [piece of 8 bytes][lane], and then 16 bits for each group of 32 columns of
//   a row, [row % 8][fragment]: the group's multipliers, or its scale if the type has none.
// - A lane has 16 quads of codes, two for each fragment. Their low fields come first, and then
// their
//   high ones. A word of either holds as many quads as fit, with a byte for each column.
// - A record has two F16 for each row, [row % 8][row / 8]. Beside multipliers they are a block's
//   scale and min. Otherwise they are the mins of a tile's two groups, if the type has such.
#pragma once

#include "layouts/ggml/format.h"
#include "layouts/tile.h"

namespace tare::ggml {

constexpr int kLaneQuads = 16;
constexpr int kPieceBytes = 32 * 8;
/// Of a record, and of a tile's groups.
constexpr int kRecordBytes = kTileRows * 4;

struct StripForm {
  StripForm(const Type& type, const TensorSource& source);

  TileShape shape;
  int bits;
  bool has_table;
  uint32_t table[4] = {};
  int zero;  ///< A level is a code, or its byte in the table, less this.

  bool has_exponent;    ///< If so, a group's scale is BF16.
  int multiplier_bits;  ///< A run has its scale's multiplier, and above that any for its min.
  int multiplier_zero;
  int second_run_shift;  ///< Of the multipliers of a group's last 16 columns.
  bool has_records;
  int record_shift;  ///< A tile's number, shifted down by this, is that of its record.

  int tile_bytes;
  int64_t records;  ///< Their offset in a strip.
  int64_t bytes;    ///< Of a strip.
};

/// A source whose rows are the strips of a matrix of blocks.
TensorSource strips_of(const Type& type, const TensorSource& source);

}  // namespace tare::ggml
