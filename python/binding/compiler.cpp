// TensorGraph and what runs one. Values are their nodes' numbers, and tensors are bare addresses.
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "borrowing.h"
#include "tare/guest_matrix.h"
#include "tare/probe.h"
#include "tare/tensor_program.h"

template <>
struct nanobind::detail::type_caster<tare::Value> {
  NB_TYPE_CASTER(tare::Value, const_name("int"))

  bool from_python(handle source, uint8_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    return try_cast(source, value.node, false);
  }
  static handle from_cpp(tare::Value given, rv_policy /*policy*/,
                         cleanup_list* /*cleanup*/) noexcept {
    return PyLong_FromLong(given.node);
  }
};

namespace tare::python {
namespace {

using Addresses = std::vector<std::uintptr_t>;
using TilingTuple = std::tuple<int, int, std::int64_t, std::int64_t, std::int64_t>;

TensorAddresses operands_of(const Addresses& inputs, const Addresses& outputs,
                            std::uintptr_t workspace) {
  TensorAddresses operands{.inputs = {}, .outputs = {}, .workspace = pointer(workspace)};
  for (const std::uintptr_t input : inputs) operands.inputs.push_back(pointer(input));
  for (const std::uintptr_t output : outputs) operands.outputs.push_back(pointer(output));
  return operands;
}

Device kind_of_device(bool on_gpu) { return on_gpu ? Device::kCuda : Device::kCpu; }

Record describe_kernel(const KernelReport& kernel) {
  return record("work"_a = kernel.work, "read_bytes"_a = kernel.read_bytes,
                "written_bytes"_a = kernel.written_bytes, "source"_a = kernel.source);
}

void bind_tensor_graph(nb::module_& module) {
  nb::enum_<DType>(module, "Element")
      .value("float64", DType::kF64)
      .value("float32", DType::kF32)
      .value("float16", DType::kF16)
      .value("bfloat16", DType::kBF16)
      .value("int64", DType::kI64)
      .value("int32", DType::kI32)
      .value("bool", DType::kBool);
  nb::enum_<Function> functions(module, "Function");
  int number = 0;
  for (const char* name :
       {"copy",    "negate", "abs",  "add",        "subtract", "multiply", "divide",  "max",
        "min",     "sqrt",   "exp",  "expm1",      "log",      "log1p",    "tanh",    "erf",
        "sin",     "cos",    "pow",  "floor",      "round",    "bit_not",  "bit_and", "bit_or",
        "bit_xor", "equal",  "less", "less_equal", "select"}) {
    functions.value(name, static_cast<Function>(number++));
  }
  nb::class_<TensorGraph>(module, "TensorGraph")
      .def(nb::init<>())
      .def("input", &TensorGraph::input)
      .def("packed_input", &TensorGraph::packed_input)
      .def("constant", &TensorGraph::constant)
      .def("integer", &TensorGraph::integer)
      .def("undefined", &TensorGraph::undefined)
      .def("iota", &TensorGraph::iota)
      .def("map", &TensorGraph::map)
      .def("cast", &TensorGraph::cast)
      .def("reduce", &TensorGraph::reduce)
      .def("broadcast", &TensorGraph::broadcast)
      .def("permute", &TensorGraph::permute)
      .def("reshape", &TensorGraph::reshape)
      .def("slice", &TensorGraph::slice)
      .def("overlay", &TensorGraph::overlay)
      .def("concatenate", &TensorGraph::concatenate)
      .def("pad", &TensorGraph::pad)
      .def("roll", &TensorGraph::roll)
      .def("gather", &TensorGraph::gather)
      .def("scatter_add", &TensorGraph::scatter_add)
      .def("segment_sum", &TensorGraph::segment_sum)
      .def("output", &TensorGraph::output)
      .def("update", &TensorGraph::update)
      .def("shape", &TensorGraph::shape)
      .def("dtype", &TensorGraph::dtype)
      .def("explain", [](const TensorGraph& self, bool on_gpu) {
        return list_of(explain(self, kind_of_device(on_gpu)), describe_kernel);
      });
}

void bind_stencil(nb::module_& module) {
  nb::class_<Stencil>(module, "Stencil")
      .def("__init__", [](Stencil* self, const TensorGraph& step,
                          bool on_gpu) { new (self) Stencil(step, kind_of_device(on_gpu)); })
      .def_static("objection", &Stencil::objection)
      .def_prop_ro("workspace_bytes", &Stencil::workspace_bytes)
      .def(
          "run",
          [](const Stencil& self, const Addresses& inputs, const Addresses& outputs,
             std::uintptr_t workspace, std::int64_t steps, const TilingTuple& tiling,
             const ExecutorTuple& executor) {
            const auto [in_pass, planes, depth, rows, columns] = tiling;
            self.run(operands_of(inputs, outputs, workspace), steps, executor_of(executor),
                     {in_pass, planes, depth, rows, columns});
          },
          WithoutGil())
      .def(
          "tune",
          [](const Stencil& self, const Addresses& inputs, const Addresses& outputs,
             std::uintptr_t workspace, std::int64_t steps, const ExecutorTuple& executor) {
            self.tune(operands_of(inputs, outputs, workspace), steps, executor_of(executor));
          },
          WithoutGil())
      .def("explain", [](const Stencil& self, std::int64_t steps, const ExecutorTuple& executor) {
        const auto [tiling, passes, kernel] = self.explain(steps, executor_of(executor));
        return record("passes"_a = passes, "steps_a_pass"_a = tiling.steps,
                      "planes"_a = tiling.planes,
                      "tile"_a = std::tuple(tiling.depth, tiling.rows, tiling.columns),
                      "kernel"_a = describe_kernel(kernel));
      });
}

}  // namespace

void bind_compiler(nb::module_& module) {
  bind_tensor_graph(module);
  bind_stencil(module);
  nb::class_<TensorProgram>(module, "TensorProgram")
      .def(
          "__init__",
          [](TensorProgram* self, const TensorGraph& graph, bool on_gpu) {
            new (self) TensorProgram(graph, kind_of_device(on_gpu));
          },
          WithoutGil())
      .def_prop_ro("workspace_bytes", &TensorProgram::workspace_bytes)
      .def(
          "run",
          [](const TensorProgram& self, const Addresses& inputs, const Addresses& outputs,
             std::uintptr_t workspace, const ExecutorTuple& executor) {
            self.run(operands_of(inputs, outputs, workspace), executor_of(executor));
          },
          WithoutGil());
  module.def("address_of",
             [](const GuestMatrix& matrix) { return reinterpret_cast<std::uintptr_t>(&matrix); });
  module.def(
      "probe",
      [](const DeviceOptions& options) {
        const DeviceFigures found = without_gil([&] { return probe(options); });
        const auto describe = [](const MemoryLevel& level) {
          return record("bytes"_a = level.bytes, "bytes_per_second"_a = level.bytes_per_second,
                        "latency_seconds"_a = level.latency_seconds);
        };
        return record("device_description"_a = found.device_description, "notes"_a = found.notes,
                      "read_bytes_per_second"_a = found.read_bytes_per_second,
                      "flops"_a = found.flops, "launch_seconds"_a = found.launch_seconds,
                      "levels"_a = list_of(found.levels, describe));
      },
      "options"_a);
}

}  // namespace tare::python
