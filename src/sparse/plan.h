// A sparse matrix on a device, cut into the pieces that its kernels take.
#pragma once

#include <optional>

#include "device/device.h"
#include "kernels/sparse/spmm.h"
#include "sparse/csr.h"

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
  int64_t bytes = 0;

 private:
  template <class T>
  const T* refer_to(dev::Device& device, const std::vector<T>& array);
  void add_tiles(dev::Device& device, const Csr& a);

  std::vector<Piece> pieces_;
  std::vector<CutRow> cut_rows_;
  std::vector<Buffer> copies_;
};

}  // namespace tare::csr
