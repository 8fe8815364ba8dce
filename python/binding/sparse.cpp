// SparseMatrix.
#include "tare/sparse.h"

#include <nanobind/stl/variant.h>
#include <sys/mman.h>

#include "borrowing.h"
#include "dense_rows.h"

namespace tare::python {
namespace {

/// Threads of Tare's own, or PyTorch's.
using AnyExecutor = std::variant<ExecutorTuple, Executor>;
/// Queries, keys, values, heads, whether it is additive, the factor, the bias, the dropout, the
/// seed's address, and then out and the softmax.
using AttentionTuple = std::tuple<DenseTuple, DenseTuple, DenseTuple, int, bool, double, MaybeDense,
                                  float, std::uintptr_t, DenseTuple, DenseTuple>;

/// A result that is about to be written. PyTorch, unlike NumPy, does not ask for huge pages, and
/// the faults of small ones would take longer than the product.
DenseRows fresh(const DenseTuple& tuple, const SparseMatrix& matrix) {
  constexpr std::uintptr_t kHugePage = 2 << 20;
  const DenseRows rows = dense(tuple);
  const std::uintptr_t begin = (std::get<0>(tuple) + kHugePage - 1) / kHugePage * kHugePage;
  const std::uintptr_t end =
      std::get<0>(tuple) + rows.count * rows.stride * bits_of(rows.dtype) / 8;
  if (!matrix.is_on_gpu() && begin + kHugePage <= end) {
    static_cast<void>(
        madvise(pointer(begin), (end - begin) / kHugePage * kHugePage, MADV_HUGEPAGE));
  }
  return rows;
}

Executor any_executor(const AnyExecutor& any) {
  return any.index() == 0 ? executor_of(std::get<0>(any)) : std::get<1>(any);
}

SparseAttention attention_from(const AttentionTuple& tuple, const SparseMatrix& matrix) {
  const auto& [q, k, v, heads, is_additive, factor, bias, dropout, seed, out, softmax] = tuple;
  return {dense(q),
          dense(k),
          dense(v),
          heads,
          is_additive,
          factor,
          dense(bias),
          dropout,
          pointer<std::int64_t>(seed),
          fresh(out, matrix),
          dense(softmax)};
}

template <auto Make>
SparseMatrix make_sparse(std::int64_t rows, std::int64_t columns, const DenseTuple& major,
                         const DenseTuple& minor, const MaybeDense& values, bool sum_repeats,
                         bool reorder, SparseTiles tiles) {
  return Make(rows, columns, flat(major), flat(minor), flat(values), {sum_repeats, reorder, tiles});
}

}  // namespace

void bind_sparse(nb::module_& module) {
  nb::enum_<Reduce>(module, "Reduce")
      .value("sum", Reduce::kSum)
      .value("mean", Reduce::kMean)
      .value("max", Reduce::kMax);
  nb::enum_<SparseTiles>(module, "SparseTiles")
      .value("never", SparseTiles::kNever)
      .value("always", SparseTiles::kAlways)
      .value("measure", SparseTiles::kIfFaster);
  nb::class_<Executor>(module, "Executor").def_ro("threads", &Executor::threads);
  module.def("own_threads", own_threads, "threads"_a = 0);

  nb::class_<SparseMatrix>(module, "SparseMatrix", nb::is_weak_referenceable())
      .def_static("from_csr", make_sparse<SparseMatrix::from_csr>, WithoutGil())
      .def_static("from_coo", make_sparse<SparseMatrix::from_coo>, WithoutGil())
      .def("on_gpu",
           [](const SparseMatrix& self, nb::handle allocate, const ExecutorTuple& executor) {
             const std::shared_ptr<void> owner = keep(allocate);
             const ReleasedGil released;
             return self.on_gpu(
                 [owner, allocate](std::int64_t bytes) { return borrow_memory(allocate, bytes); },
                 executor_of(executor));
           })
      .def("transposed", &SparseMatrix::transposed)
      .def_prop_ro("rows", &SparseMatrix::rows)
      .def_prop_ro("columns", &SparseMatrix::columns)
      .def_prop_ro("entries", &SparseMatrix::entries)
      .def_prop_ro("has_values", &SparseMatrix::has_values)
      .def("bytes", &SparseMatrix::bytes, WithoutGil())
      .def("uses_tiles", &SparseMatrix::uses_tiles, WithoutGil())
      .def("row_sizes",
           [](const SparseMatrix& self) {
             return array_of(without_gil([&] { return self.row_sizes(); }));
           })
      .def("list_entries",
           [](const SparseMatrix& self) {
             return arrays_of(without_gil([&] { return self.list_entries(); }));
           })
      .def(
          "multiply",
          [](const SparseMatrix& self, const DenseTuple& x, const DenseTuple& out, Reduce reduce,
             const MaybeDense& values, const AnyExecutor& executor) {
            self.multiply(dense(x), fresh(out, self), any_executor(executor), reduce, flat(values));
          },
          WithoutGil())
      .def(
          "max_backward",
          [](const SparseMatrix& self, const DenseTuple& x, const DenseTuple& out,
             const DenseTuple& of_out, const DenseTuple& shares, const DenseTuple& of_x,
             const MaybeDense& values, const AnyExecutor& executor) {
            self.max_backward(dense(x), dense(out), dense(of_out), fresh(shares, self),
                              fresh(of_x, self), any_executor(executor), flat(values));
          },
          WithoutGil())
      .def(
          "sample_product",
          [](const SparseMatrix& self, const DenseTuple& x, const DenseTuple& y,
             const DenseTuple& out, const AnyExecutor& executor) {
            self.sample_product(dense(x), dense(y), flat(out), any_executor(executor));
          },
          WithoutGil())
      .def(
          "attend",
          [](const SparseMatrix& self, const AttentionTuple& attention,
             const AnyExecutor& executor) {
            self.attend(attention_from(attention, self), any_executor(executor));
          },
          WithoutGil())
      .def(
          "attend_backward",
          [](const SparseMatrix& self, const AttentionTuple& attention, const DenseTuple& of_out,
             const DenseTuple& of_q, const DenseTuple& of_k, const DenseTuple& of_v,
             const MaybeDense& of_bias, const AnyExecutor& executor) {
            self.attend_backward(attention_from(attention, self),
                                 {dense(of_out), fresh(of_q, self), fresh(of_k, self),
                                  fresh(of_v, self), dense(of_bias)},
                                 any_executor(executor));
          },
          WithoutGil());
}

}  // namespace tare::python
