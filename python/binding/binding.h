// What the parts of the Python module share.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <string_view>
#include <utility>

#include "tare/error.h"

namespace tare::python {

namespace nb = nanobind;
using namespace nb::literals;

/// While it shuts down, Python before 3.14 ends a thread that asks for the GIL by unwinding it,
/// which aborts the process in nanobind's guard. This one parks the thread, as later Pythons do.
class ReleasedGil {
 public:
  ReleasedGil() = default;
  ReleasedGil(const ReleasedGil&) = delete;
  ReleasedGil& operator=(const ReleasedGil&) = delete;
  ~ReleasedGil() {
    try {
      PyEval_RestoreThread(thread_);
    } catch (...) {
      for (;;) pause();
    }
  }

 private:
  PyThreadState* thread_ = PyEval_SaveThread();
};

using WithoutGil = nb::call_guard<ReleasedGil>;

template <class Call>
auto without_gil(const Call& call) {
  const ReleasedGil released;
  return call();
}

template <class T = void>
T* pointer(std::uintptr_t address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
}

/// A name or a message may quote a file or a path, and so need not be UTF-8.
inline nb::str text_of(std::string_view text) {
  return nb::steal<nb::str>(PyUnicode_DecodeUTF8(text.data(), text.size(), "backslashreplace"));
}

/// A dictionary that `--json` can print.
using Record = nb::typed<nb::dict, nb::str, nb::any>;

/// Takes what Python's dict() takes: `"name"_a = value` and `**other`.
template <class... Fields>
Record record(Fields&&... fields) {
  return nb::cast<nb::dict>(nb::dict().type()(std::forward<Fields>(fields)...));
}

/// The list of `convert(item)` for each item.
template <class Items, class Convert>
auto list_of(const Items& items, const Convert& convert) {
  nb::typed<nb::list, decltype(convert(*items.begin()))> list;
  for (const auto& item : items) list.append(convert(item));
  return list;
}

/// Lets one Python thread watch and cancel another's long call. The worker never takes the GIL,
/// which a loading tokenizer holds for as long as the weights take to pack.
struct Progress {
  std::atomic<std::int64_t> done = 0;
  std::atomic<std::int64_t> total = 0;
  std::atomic<bool> cancelled = false;

  std::function<void(std::int64_t, std::int64_t)> callback() {
    return [this](std::int64_t done_now, std::int64_t total_now) {
      if (cancelled) throw Error("cancelled");
      total = total_now;
      done = done_now;
    };
  }
};

void bind_requests(nb::module_& module);
void bind_serialising(nb::module_& module);
void bind_engine(nb::module_& module);
void bind_prefixes(nb::module_& module);
void bind_guest_matrix(nb::module_& module);
void bind_sparse(nb::module_& module);
void bind_sparse_jobs(nb::module_& module);
void bind_archives(nb::module_& module);
void bind_arrays(nb::module_& module);
void bind_conversion(nb::module_& module);
void bind_collectives(nb::module_& module);
void bind_planning(nb::module_& module);
void bind_reports(nb::module_& module);
void bind_compiler(nb::module_& module);
void bind_diagnosis(nb::module_& module);
void bind_training(nb::module_& module);

}  // namespace tare::python
