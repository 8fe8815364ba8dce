// Windows of 16 rows: which rows belong together, and their tiles for tensor cores.
#pragma once

#include <optional>

#include "kernels/sparse/spmm.h"
#include "sparse/csr.h"

namespace tare::csr {

/// An order in which the rows of a window share many columns, and the next window lies nearby.
Indices order_by_shared_columns(const Csr& a, const Csr& transpose);

struct Condensed {
  std::vector<Tile> tiles;
  std::vector<BFloat16> values;  ///< Empty if all are 1.
  Indices starts;                ///< Of each window's tiles, and their end.
};

/// Nothing, if BF16 cannot hold a value.
std::optional<Condensed> condense(const Csr& a);

}  // namespace tare::csr
