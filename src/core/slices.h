// Parts of tensors, which are read where they lie.
#pragma once

#include <string>
#include <vector>

#include "core/tensor_source.h"

namespace tare {

/// `count` rows of a matrix, from row `first` on.
TensorSource slice_rows(TensorSource source, int64_t first, int64_t count, std::string name);

/// A tensor of two or more dimensions as a matrix: all but the last become its rows.
TensorSource flatten(TensorSource source);

/// The matrices of a tensor of three dimensions, named by `part_name`.
std::vector<TensorSource> unstack(const TensorSource& source);

inline std::string part_name(const std::string& whole, int64_t index) {
  return whole + "." + std::to_string(index);
}

}  // namespace tare
