// Codebook rows as a GPU holds them, laid out by the host.
//
// A strip is words: the 16 levels, the rows' scales, and then its tiles. A tile is one block of
// each row: [half][lane][four of the lane's eight fragments], and then the blocks' last words.
// Those, and the rows' scales, have rows r, r + 8, r + 16 and r + 24 together, as one lane needs
// them.
#pragma once

#include "layouts/codebook/format.h"
#include "layouts/tile.h"

namespace tare::codebook {

static_assert(kBlockWidth == kTileColumns);

constexpr int kRowScalesAt = 32;  // So that tiles begin at a multiple of 128 bytes.
constexpr int kTilesAt = kRowScalesAt + kTileRows;
constexpr int kTileWords = kTileRows * kBlockWords;
constexpr int kScalesInTile = kTileRows * kCodeWords;

/// A source whose rows are the strips of a matrix, with each word as an F32.
TensorSource strips_of(const Type& type, const TensorSource& source);

}  // namespace tare::codebook
