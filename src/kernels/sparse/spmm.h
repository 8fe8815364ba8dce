// The product of a sparse matrix and dense rows. Work is balanced over entries, after HP-SpMM.
#pragma once

#include "device/kernel.h"
#include "kernels/sparse/pattern.h"

namespace tare::csr {

/// What row i makes of its entries (i, j), whose values are v, in each feature by itself.
enum class Aggregation : uint8_t {
  kSum,  ///< The sum of v * x[j].
  kMean,
  kMax,
  // The two passes of the maximum's gradient, which are not for BF16.
  kTies,     ///< How many of v * x[j] equal own[i].
  kWinners,  ///< The sum of v * shares[j], where v * own[i] equals x[j].
};

/// An empty row gives zeros. Cut rows are left in `partial`, for MergeSums.
struct SpmmCall {
  Pattern a;
  Values values;
  Aggregation aggregation = Aggregation::kSum;
  Rows x;
  Rows out;
  Rows own;
  Rows shares;
  Rows partial;  ///< A row of sums for each slot.
};

/// A window of 16 rows drops its empty columns, and is cut into tiles of 16, after DTC-SpMM.
struct alignas(16) Tile {
  static constexpr int kSide = 16;

  int32_t columns[kSide];  ///< A window's last tile repeats its last column.
  uint16_t masks[kSide];   ///< Of each row: bit k says that it has an entry in columns[k].
  uint8_t before[kSide];   ///< The entries in the rows above.
  int32_t first_value;     ///< Values go row by row.
};

/// Consecutive tiles of one window.
struct TilePiece {
  int window;
  int begin;
  int end;
  int slot;   ///< Row r of the window goes to slot + r * parts, or to the result if this is -1.
  int parts;  ///< The pieces in the window.
};

struct Tiles {
  const Tile* tiles = nullptr;
  const BFloat16* values = nullptr;  ///< Null if all are 1.
  const int32_t* rows = nullptr;     ///< 16 for each window, of which the last few may be -1.
  const TilePiece* pieces = nullptr;
  int piece_count = 0;
};

/// Sums of BF16 rows on tensor cores.
struct TiledSpmmCall {
  Tiles a;
  Rows x;
  Rows out;
  Rows partial;
};

}  // namespace tare::csr

namespace tare {

TARE_KERNEL(void, spmm, const csr::SpmmCall& call);

namespace cuda {
__attribute__((weak)) void tiled_spmm(dev::Cuda& device, const csr::TiledSpmmCall& call);
}

}  // namespace tare
