// PyTorch's threads, streams and memory, as the library borrows them.
#pragma once

#include <nanobind/stl/tuple.h>

#include <memory>
#include <tuple>

#include "binding.h"
#include "tare/device.h"

namespace tare::python {

/// The number of threads, the address of GOMP_parallel or zero, and the CUDA stream.
using ExecutorTuple = std::tuple<int, std::uintptr_t, std::uintptr_t>;

/// GCC's, LLVM's and Intel's OpenMP libraries all have this entry, so any of them can lend its
/// threads without being linked.
using OpenMpParallel = void(void (*run)(void*), void* data, unsigned threads, unsigned flags);

inline void run_team(OpenMpParallel* parallel, int threads, const std::function<void(int)>& work) {
  std::atomic<int> arrived = 0;
  auto join = [&] { work(arrived++); };
  parallel([](void* erased) { (*static_cast<decltype(join)*>(erased))(); }, &join, threads, 0);
}

inline Executor executor_of(const ExecutorTuple& tuple) {
  const auto& [threads, parallel, stream] = tuple;
  Executor executor{threads, {}, pointer<CUstream_st>(stream)};
  if (parallel != 0) executor.team = std::bind_front(run_team, pointer<OpenMpParallel>(parallel));
  return executor;
}

/// A pointer to `data` that keeps the object alive, and that any thread may drop.
inline std::shared_ptr<void> keep(nb::handle owner, void* data = nullptr) {
  return {data, [owner = owner.inc_ref()](void*) {
            const nb::gil_scoped_acquire held;
            owner.dec_ref();
          }};
}

/// Keeps what allocate(bytes) returns, a tensor, for as long as its memory is in use.
inline std::shared_ptr<void> borrow_memory(nb::handle allocate, std::int64_t bytes) {
  const nb::gil_scoped_acquire held;
  const nb::object tensor = allocate(bytes);
  return keep(tensor, pointer(nb::cast<std::uintptr_t>(tensor.attr("data_ptr")())));
}

}  // namespace tare::python
