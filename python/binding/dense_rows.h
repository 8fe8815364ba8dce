// The arrays of tare.sparse. As for GuestMatrix, those that it is given come as bare addresses.
#pragma once

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>

#include "binding.h"
#include "tare/sparse.h"

namespace tare::python {

/// Address, type, count, width and stride.
using DenseTuple =
    std::tuple<std::uintptr_t, std::string_view, std::int64_t, std::int64_t, std::int64_t>;
using MaybeDense = std::optional<DenseTuple>;

inline DenseRows dense(const MaybeDense& tuple) {
  if (!tuple) return {};
  const auto& [address, dtype, count, width, stride] = *tuple;
  return {pointer(address), dtype_named(dtype).value(), count, width, stride};
}

inline View<1> flat(const MaybeDense& tuple) {
  const DenseRows rows = dense(tuple);
  return {rows.data, rows.dtype, rows.count * rows.width};
}

template <class T>
using VectorIn = nb::ndarray<const T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

template <class T>
std::span<const T> span_in(
    const nb::ndarray<const T, nb::ndim<1>, nb::c_contig, nb::device::cpu>& array) {
  return {array.data(), array.size()};
}

template <class T>
auto array_of(std::vector<T> values) {
  auto* owned = new std::vector<T>(std::move(values));
  const nb::capsule owner(
      owned, [](void* erased) noexcept { delete static_cast<std::vector<T>*>(erased); });
  return nb::ndarray<nb::numpy, T, nb::ndim<1>>(owned->data(), {owned->size()}, owner);
}

inline auto arrays_of(SparseMatrix::Entries entries) {
  return std::tuple(array_of(std::move(entries.rows)), array_of(std::move(entries.columns)),
                    array_of(std::move(entries.values)));
}

}  // namespace tare::python
