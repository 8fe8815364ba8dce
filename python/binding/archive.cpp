// Archives, and the tensors in them.
#include "tare/archive.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <memory>

#include "binding.h"
#include "tare/files.h"
#include "tare/gguf.h"
#include "tare/inspect.h"
#include "tare/tensor_file.h"

namespace tare::python {
namespace {

namespace fs = std::filesystem;

template <class Byte>
using ByteArray = nb::ndarray<Byte, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using InputBytes = ByteArray<const uint8_t>;
using OutputBytes = ByteArray<uint8_t>;

std::span<const std::byte> bytes_of(const InputBytes& array) {
  return std::as_bytes(std::span(array.data(), array.size()));
}

template <auto kCall, class... Paths>
ArchiveSummary watched(const Paths&... paths, ArchiveOptions options, Progress& progress) {
  options.on_progress = progress.callback();
  return kCall(paths..., options);
}

template <auto kCall>
auto in_memory(const InputBytes& input, int threads) {
  auto result = std::make_unique<OwnedBytes>();
  {
    const ReleasedGil released;
    *result = kCall(bytes_of(input), threads);
  }
  const std::span<std::byte> bytes = result->bytes;
  const nb::capsule owner(result.release(),
                          [](void* owned) noexcept { delete static_cast<OwnedBytes*>(owned); });
  return nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>>(bytes.data(), {bytes.size()}, owner);
}

void read(const TensorFile& file, const std::vector<std::tuple<int, int64_t, OutputBytes>>& parts) {
  std::vector<TensorFile::Read> reads;
  reads.reserve(parts.size());
  for (const auto& [tensor, offset, into] : parts) {
    reads.push_back({tensor, offset, std::as_writable_bytes(std::span(into.data(), into.size()))});
  }
  const ReleasedGil released;
  file.read(reads);
}

using NamedTensor = std::tuple<std::string, std::string, std::vector<int64_t>, InputBytes>;

void save(const fs::path& path, const std::vector<NamedTensor>& tensors, const Metadata& metadata,
          const ArchiveOptions& options) {
  std::vector<TensorView> views;
  views.reserve(tensors.size());
  for (const auto& [name, dtype, shape, data] : tensors) {
    views.push_back({name, dtype_named(dtype).value(), shape, bytes_of(data)});
  }
  const ReleasedGil released;
  save_tensors(path, std::move(views), metadata, options);
}

void bind_tensor_file(nb::module_& module) {
  using Tensor = TensorFile::Tensor;
  nb::class_<Tensor>(module, "StoredTensor")
      .def_ro("name", &Tensor::name)
      .def_prop_ro("dtype", [](const Tensor& tensor) { return name_of(tensor.dtype); })
      .def_ro("shape", &Tensor::shape)
      .def_ro("bytes", &Tensor::bytes)
      .def_ro("stored_bytes", &Tensor::stored_bytes);
  nb::class_<TensorFile>(module, "TensorFile")
      .def(nb::init<const fs::path&, const ArchiveOptions&>(), "path"_a, "options"_a)
      .def("tensors", &TensorFile::tensors, nb::rv_policy::copy)
      .def("metadata", &TensorFile::metadata)
      .def("is_archive", &TensorFile::is_archive)
      .def("base_name",
           [](const TensorFile& file) {
             return file.base_name() ? std::optional(text_of(*file.base_name())) : std::nullopt;
           })
      .def("read", &read, "parts"_a,
           "A part is a tensor's index, an offset and the bytes to fill.");
  module.def("save_tensors", &save, "path"_a, "tensors"_a, "metadata"_a, "options"_a);
}

}  // namespace

void bind_archives(nb::module_& module) {
  nb::class_<ArchiveOptions>(module, "ArchiveOptions")
      .def(nb::init<>())
      .def_rw("base", &ArchiveOptions::base)
      .def_rw("base_name", &ArchiveOptions::base_name)
      .def_rw("force", &ArchiveOptions::force)
      .def_rw("threads", &ArchiveOptions::threads);
  nb::class_<ArchiveSummary>(module, "ArchiveSummary")
      .def_ro("archives", &ArchiveSummary::archives)
      .def_ro("other_files", &ArchiveSummary::other_files)
      .def_ro("unchecked_files", &ArchiveSummary::unchecked_files)
      .def_ro("unpacked_bytes", &ArchiveSummary::unpacked_bytes)
      .def_ro("packed_bytes", &ArchiveSummary::packed_bytes)
      .def_prop_ro("notes",
                   [](const ArchiveSummary& self) { return list_of(self.notes, text_of); });
  module.def("pack", &watched<pack, fs::path, fs::path>, "source"_a, "destination"_a, "options"_a,
             "progress"_a, WithoutGil());
  module.def("unpack", &watched<unpack, fs::path, fs::path>, "source"_a, "destination"_a,
             "options"_a, "progress"_a, WithoutGil());
  module.def("verify", &watched<verify, fs::path>, "path"_a, "options"_a, "progress"_a,
             WithoutGil());
  module.def("is_archive", &is_archive);
  module.def("is_gguf", &is_gguf);
  module.def("gguf_metadata", &gguf_metadata, "path"_a, "prefix"_a, WithoutGil());
  module.def("pack_bytes", &in_memory<pack_bytes>, "data"_a, "threads"_a);
  module.def("unpack_bytes", &in_memory<unpack_bytes>, "data"_a, "threads"_a);
  module.def(
      "write_file",
      [](const fs::path& path, const nb::bytes& bytes, bool replace) {
        write_file(path, std::as_bytes(std::span(bytes.c_str(), bytes.size())), replace);
      },
      "path"_a, "data"_a, "replace"_a);
  module.def("cache_location", &cache_location);
  module.def("check_config", &check_config);
  bind_tensor_file(module);
}

}  // namespace tare::python
