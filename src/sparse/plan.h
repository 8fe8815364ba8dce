// A sparse matrix on a device, cut into the pieces that its kernels take.
#pragma once

#include <optional>

#include "kernels/sparse/spmm.h"
#include "sparse/csr.h"
#include "sparse/held.h"

namespace tare::csr {

class Plan {
 public:
  /// On the CPU, it reads the matrix where that lies. A GPU's copy is complete when this returns.
  Plan(dev::Device& device, const Csr& a, bool with_tiles = false);

  struct Tiled {
    Tiles tiles;
    Pattern cuts;  ///< Has only the cut rows and their slots.
  };

  Pattern pattern;
  Values values;
  std::optional<Tiled> tiled;
  HeldArrays arrays;

 private:
  void add_tiles(dev::Device& device, const Csr& a);

  std::vector<Piece> pieces_;
  std::vector<CutRow> cut_rows_;
};

}  // namespace tare::csr
