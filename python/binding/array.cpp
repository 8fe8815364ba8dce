// Arrays within an error bound.
#include "tare/array.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "binding.h"

namespace tare::python {
namespace {

namespace fs = std::filesystem;

using StoredBytes = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
/// An address, a type, a shape, strides in values, and a device.
using ArrayView =
    std::tuple<std::uintptr_t, std::string, std::vector<int64_t>, std::vector<int64_t>, Device>;

array::View view_of(const ArrayView& view) {
  const auto& [address, dtype, shape, strides, device] = view;
  return {pointer(address), dtype_named(dtype).value(), shape, strides, device};
}

nb::bytes compress_array(const ArrayView& values, const array::Options& options) {
  const auto stored = without_gil([&] { return array::compress(view_of(values), options); });
  return nb::bytes(stored.data(), stored.size());
}

/// `fetch(offset, size)` returns those bytes. It outlives the reader.
array::Source source_of(const std::string& name, int64_t size, nb::handle fetch) {
  return {name, size, [name, fetch](int64_t offset, std::span<std::byte> into) {
            const nb::gil_scoped_acquire gil;
            const nb::bytes bytes(fetch(offset, into.size()));
            if (bytes.size() != into.size()) throw Error(name + " is truncated");
            std::memcpy(into.data(), bytes.data(), into.size());
          }};
}

Record record_of(const array::Info& info) {
  const auto precision = [](const array::Precision& each) {
    return record("abs_error"_a = each.abs_error, "bytes"_a = each.bytes);
  };
  return record("name"_a = text_of(info.name), "dtype"_a = name_of(info.dtype),
                "shape"_a = info.shape, "range"_a = info.range,
                "precisions"_a = list_of(info.precisions, precision));
}

void bind_array_reader(nb::module_& module) {
  using array::Reader;
  nb::class_<Reader>(module, "ArrayReader")
      .def(nb::init<const fs::path&>(), "path"_a, WithoutGil())
      .def(
          "__init__",
          [](Reader* self, const StoredBytes& data) {
            new (self) Reader(std::as_bytes(std::span(data.data(), data.size())));
          },
          "data"_a.noconvert(), nb::keep_alive<1, 2>())
      .def(
          "__init__",
          [](Reader* self, const std::string& name, int64_t size, const nb::callable& fetch) {
            new (self) Reader(source_of(name, size, fetch));
          },
          "name"_a, "size"_a, "fetch"_a, nb::keep_alive<1, 4>())
      .def("arrays", [](const Reader& self) { return list_of(self.arrays(), record_of); })
      .def(
          "read",
          [](Reader& self, int index, const ArrayView& into, const std::vector<int64_t>& origin,
             const array::Options& options) {
            return self.read(index, view_of(into), origin, options);
          },
          "array"_a, "into"_a, "origin"_a, "options"_a, WithoutGil())
      .def("bytes_read", &Reader::bytes_read, WithoutGil());
}

}  // namespace

void bind_arrays(nb::module_& module) {
  using array::Options;
  nb::class_<array::Bound>(module, "ArrayBound")
      .def_rw("abs_error", &array::Bound::abs_error)
      .def_rw("rel_error", &array::Bound::rel_error);
  nb::class_<Options>(module, "ArrayOptions")
      .def(nb::init<>())
      .def_ro("bound", &Options::bound)
      .def_rw("fill_value", &Options::fill_value)
      .def_rw("threads", &Options::threads)
      .def("use_stream", [](Options& self, std::uintptr_t stream) {
        self.stream = pointer<CUstream_st>(stream);
      });
  module.def("compress_array", &compress_array, "values"_a, "options"_a);
  module.def("is_array_file", &array::is_array_file, "path"_a);
  module.def(
      "pack_arrays",
      [](const fs::path& source, const fs::path& destination, const Options& options,
         ArchiveOptions archive, Progress& progress) {
        archive.on_progress = progress.callback();
        return array::pack(source, destination, options, archive);
      },
      WithoutGil());
  module.def(
      "unpack_arrays",
      [](const fs::path& source, const fs::path& destination, const Options& options,
         ArchiveOptions archive, Progress& progress) {
        archive.on_progress = progress.callback();
        return array::unpack(source, destination, options.bound, archive);
      },
      WithoutGil());
  module.def(
      "verify_arrays",
      [](const fs::path& path, ArchiveOptions archive, Progress& progress) {
        archive.on_progress = progress.callback();
        return array::verify(path, archive);
      },
      WithoutGil());
  bind_array_reader(module);
}

}  // namespace tare::python
