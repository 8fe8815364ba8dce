#include "sparse/graph/metis.h"

#include <dlfcn.h>

#include <array>
#include <mutex>
#include <numeric>

#include "core/ending.h"
#include "core/error.h"

namespace tare::metis {
namespace {

/// Its header's types are set when it is built, and every argument is a pointer.
using Function = int(...);

Function* function_in(void* library, const char* name) {
  return reinterpret_cast<Function*>(dlsym(library, name));
}

/// Null unless there is a version 5 with indices of 32 bits, as Debian's and conda-forge's have.
void* library() {
  static void* const loaded = []() -> void* {
    for (const char* name : {"libmetis.so.5", "libmetis.so"}) {
      void* found = dlopen(name, RTLD_NOW);
      Function* set_defaults =
          found != nullptr ? function_in(found, "METIS_SetDefaultOptions") : nullptr;
      if (set_defaults == nullptr) continue;
      std::array<int32_t, 128> options{};  // It sets 40 of its indices.
      set_defaults(options.data());
      if (options[40] == 0) return found;
    }
    return nullptr;
  }();
  return loaded;
}

ForkSafeMutex& in_use() {
  static ForkSafeMutex mutex;  // Its random numbers are the process's.
  return mutex;
}

template <class... Pointers>
void call(const char* name, const Pointers&... arguments) {
  if (library() == nullptr) {
    fail(ErrorKind::kSystem,
         "this needs METIS 5 with 32-bit indices: install libmetis5, or conda-forge's metis");
  }
  const std::scoped_lock lock(in_use());
  if (const int status = function_in(library(), name)(arguments...); status != 1) {
    fail(ErrorKind::kSystem, "{} failed with status {}", name, status);
  }
}

}  // namespace

bool is_installed() { return library() != nullptr; }

csr::Indices nested_dissection(const csr::Adjacency& graph) {
  const int32_t vertices = graph.vertices();
  csr::Indices order(vertices);
  csr::Indices places(vertices);
  std::iota(places.begin(), places.end(), 0);
  if (graph.arcs() == 0) return places;
  call("METIS_NodeND", &vertices, graph.starts.data(), graph.ends.data(), nullptr, nullptr,
       order.data(), places.data());
  return places;
}

csr::Indices partition(const csr::Adjacency& graph, int parts) {
  const int32_t vertices = graph.vertices();
  const int32_t constraints = 1;
  int32_t cut = 0;
  csr::Indices owners(vertices);
  if (parts == 1 || vertices <= parts || graph.arcs() == 0) {  // METIS cannot take these.
    for (int v = 0; v < vertices; ++v) owners[v] = v % parts;
    return owners;
  }
  call("METIS_PartGraphKway", &vertices, &constraints, graph.starts.data(), graph.ends.data(),
       nullptr, nullptr, nullptr, &parts, nullptr, nullptr, nullptr, &cut, owners.data());
  return owners;
}

}  // namespace tare::metis
