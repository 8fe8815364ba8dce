// tare._native: include/tare, name for name. The build generates its stub, _native.pyi.
#include <chrono>
#include <exception>
#include <thread>

#include "binding.h"
#include "tare/exit.h"

namespace nb = nanobind;

namespace {

/// The Python class is looked up only here, so that the stub generator can load this module alone.
void raise_tare_error(const std::exception_ptr& exception, void* /*payload*/) {
  try {
    std::rethrow_exception(exception);
  } catch (const tare::Error& error) {
    const nb::object type = nb::module_::import_("tare.errors").attr("TareError");
    const nb::str text = tare::python::text_of(error.what());
    if (!text.is_valid()) return;
    const nb::tuple arguments = nb::make_tuple(text, nb::cast(error.kind()).attr("name"));
    PyErr_SetObject(type.ptr(), arguments.ptr());
  }
}

/// Its thread needs no GIL, and so still runs while Python shuts down.
void exit_after(double seconds, int status) {
  std::thread([=] {
    std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
    tare::exit_now(status);
  }).detach();
}

}  // namespace

NB_MODULE(_native, module) {
  using namespace tare::python;

  // A program may well end while its model is alive.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(raise_tare_error);
  module.doc() = "The C++ library. Its headers, in include/tare, describe each name.";
  module.attr("version") = TARE_VERSION;
  module.def("exit_after", exit_after, "seconds"_a, "status"_a);

  nb::enum_<tare::ErrorKind>(module, "ErrorKind")
      .value("input", tare::ErrorKind::kInput)
      .value("system", tare::ErrorKind::kSystem)
      .value("device", tare::ErrorKind::kDevice);

  nb::class_<Progress>(module, "Progress")
      .def(nb::init<>())
      .def_prop_ro("done", [](const Progress& progress) { return progress.done.load(); })
      .def_prop_ro("total", [](const Progress& progress) { return progress.total.load(); })
      .def("cancel", [](Progress& progress) { progress.cancelled = true; });

  bind_requests(module);
  bind_serialising(module);
  bind_engine(module);
  bind_prefixes(module);
  bind_guest_matrix(module);
  bind_sparse(module);
  bind_archives(module);
  bind_arrays(module);
  bind_conversion(module);
  bind_collectives(module);
  bind_sparse_jobs(module);
  bind_planning(module);
  bind_reports(module);
  bind_compiler(module);
  bind_diagnosis(module);
  bind_training(module);
}
