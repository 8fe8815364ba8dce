// Tensors as tuples, which cost less to pass than arrays do.
#pragma once

#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>

#include <optional>
#include <string>

#include "binding.h"
#include "tare/codec.h"

namespace tare::python {

/// Address, the type as safetensors names it, and count.
using ValuesTuple = std::tuple<std::uintptr_t, std::string_view, std::int64_t>;

inline DType dtype_called(std::string_view name) {
  if (const std::optional<DType> dtype = dtype_named(name)) return *dtype;
  throw Error("no element type is called '" + std::string(name) + "'");
}

inline comm::Values values_at(const ValuesTuple& tuple) {
  const auto& [address, dtype, count] = tuple;
  return {pointer(address), dtype_called(dtype), count};
}

}  // namespace tare::python
