// Packed matrices as producers. A kernel's tasks are launched in slabs, and the rows that a slab
// reads are decoded just before it, into memory that stays in the cache.
#pragma once

#include "compiler/generated/loops.h"

namespace tare::gen {

struct Slab {
  /// Rows of one of the kernel's buffers.
  struct Decoded {
    int buffer;
    int first;
    int count;
    int64_t offset;  ///< In bytes, from the start of the room for decoded rows.
  };

  int64_t first_task;
  int64_t tasks;
  std::vector<Decoded> decoded = {};
  int64_t bytes = 0;
};

/// Slabs that decode about so many bytes each. There is only one if the kernel reads no packed
/// matrix, or does not go through its rows in order.
std::vector<Slab> cut_slabs(const std::vector<TensorNode>& nodes, const LoopNest& nest,
                            int64_t bytes);

}  // namespace tare::gen
