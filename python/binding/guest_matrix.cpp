// GuestMatrix, a packed matrix in PyTorch's memory. A call must cost about a microsecond, so
// tensors come as bare addresses, and arguments only by position.
#include "tare/guest_matrix.h"

#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>

#include <tuple>

#include "borrowing.h"

namespace tare::python {
namespace {

/// Address, count and stride.
using RowsTuple = std::tuple<std::uintptr_t, int, std::int64_t>;

Bf16Rows rows_of(const RowsTuple& rows) {
  const auto& [address, count, stride] = rows;
  return {pointer(address), count, stride};
}

}  // namespace

void bind_guest_matrix(nb::module_& module) {
  nb::class_<GuestMatrix>(module, "GuestMatrix", nb::is_weak_referenceable())
      .def(
          "__init__",
          [](GuestMatrix* self, bool on_gpu, const RowsTuple& weights, int columns,
             nb::handle allocate, const ExecutorTuple& executor) {
            new (self) GuestMatrix(on_gpu ? Device::kCuda : Device::kCpu, rows_of(weights), columns,
                                   std::bind_front(borrow_memory, allocate), executor_of(executor));
          },
          "on_gpu"_a, "weights"_a, "columns"_a, "allocate"_a, "executor"_a, WithoutGil())
      .def_prop_ro("rows", &GuestMatrix::rows)
      .def_prop_ro("columns", &GuestMatrix::columns)
      .def_prop_ro("format", &GuestMatrix::format)
      .def_prop_ro("bytes", &GuestMatrix::bytes)
      .def_prop_ro("padded_rows", &GuestMatrix::padded_rows)
      .def_prop_ro("padded_columns", &GuestMatrix::padded_columns)
      .def(
          "multiply",
          [](const GuestMatrix& self, const RowsTuple& x, std::uintptr_t bias, const RowsTuple& out,
             const ExecutorTuple& executor) {
            self.multiply(rows_of(x), pointer(bias), rows_of(out), executor_of(executor));
          },
          WithoutGil())
      .def(
          "multiply_untransposed",
          [](const GuestMatrix& self, const RowsTuple& x, const RowsTuple& out,
             const ExecutorTuple& executor) {
            self.multiply_untransposed(rows_of(x), rows_of(out), executor_of(executor));
          },
          WithoutGil())
      .def(
          "gather",
          [](const GuestMatrix& self, std::uintptr_t ids, const RowsTuple& out,
             const ExecutorTuple& executor) {
            self.gather(pointer<std::int32_t>(ids), rows_of(out), executor_of(executor));
          },
          WithoutGil())
      .def(
          "unpack",
          [](const GuestMatrix& self, int first, const RowsTuple& out,
             const ExecutorTuple& executor) {
            self.unpack(first, rows_of(out), executor_of(executor));
          },
          WithoutGil());
}

}  // namespace tare::python
