// Runs the kernels of shortest paths and of sparse tensors, beside what they should compute.
#pragma once

#include "check/sparse_rig.h"

namespace tare {

/// Both methods, on a directed graph of which some vertices cannot be reached. Infinity counts as
/// -1.
SparseRig::Comparisons compare_paths(Rig& rig, DType dtype, int vertices);

/// MTTKRP along the first mode, of random entries and then of a model's values at them.
SparseRig::Comparisons compare_mttkrp(Rig& rig, const std::vector<int64_t>& shape, int entries,
                                      int width);

}  // namespace tare
