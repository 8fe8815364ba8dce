// NumPy's .npy files: magic bytes, a version, a header's size, that header, and one array's data.
#pragma once

#include <string>
#include <vector>

#include "io/byte_source.h"
#include "tare/dtype.h"

namespace tare {

struct NpyLayout {
  DType dtype = DType::kF32;
  std::vector<int64_t> shape;
  bool is_column_major = false;
  bool is_big_endian = false;
  std::string start;  ///< The bytes before the data, as they would be for little-endian values.
};

bool is_npy(const ByteSource& file);

/// Reads the header alone, and checks that the array fills the rest of the file.
NpyLayout read_npy_layout(const ByteSource& file);

/// The bytes before the data of a little-endian array.
std::string format_npy_start(DType dtype, std::span<const int64_t> shape, bool is_column_major);

}  // namespace tare
