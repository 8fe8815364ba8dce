// Calls about a model's plan. Each returns the dictionary that `--json` prints.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "binding.h"
#include "tare/explain.h"
#include "tare/tune.h"

namespace tare::python {
namespace {

nb::dict report_plan(const PlanReport& plan) {
  nb::list launches;
  for (const LaunchReport& launch : plan.launches) {
    nb::dict row;
    row["work"] = launch.work;
    row["matrix"] = launch.matrix;
    row["weight_bytes"] = launch.weight_bytes;
    row["activation_bytes"] = launch.activation_bytes;
    row["cache_bytes"] = launch.cache_bytes;
    launches.append(row);
  }
  nb::dict result;
  result["launches"] = launches;
  result["buffer_bytes"] = plan.buffer_bytes;
  return result;
}

nb::object report_placement(const PlacementReport& placement) {
  if (placement.matrices.empty()) return nb::none();
  nb::list matrices;
  for (const PlacedMatrix& matrix : placement.matrices) {
    nb::dict row;
    row["name"] = matrix.name;
    row["gpu_bytes"] = matrix.gpu_bytes;
    row["host_bytes"] = matrix.host_bytes;
    matrices.append(row);
  }
  nb::dict speeds;
  speeds["gpu"] = placement.speeds.gpu;
  speeds["host"] = placement.speeds.host;
  speeds["link"] = placement.speeds.link;
  speeds["round_trip"] = placement.speeds.round_trip;
  nb::dict result;
  result["matrices"] = matrices;
  result["gpu_bytes"] = placement.gpu_bytes;
  result["host_bytes"] = placement.host_bytes;
  result["streamed_bytes"] = placement.streamed_bytes;
  result["workspace_bytes"] = placement.workspace_bytes;
  result["kv_bytes"] = placement.kv_bytes;
  result["speeds"] = speeds;
  result["token_seconds"] = placement.token_seconds;
  return result;
}

nb::dict report_explanation(const ModelSource& model, const ExplainOptions& options) {
  const Explanation found = without_gil([&] { return explain(model, options); });
  nb::dict result;
  result["device_description"] = found.device_description;
  result["notes"] = found.notes;
  result["piece_rows"] = found.piece_rows;
  result["fused"] = report_plan(found.fused);
  result["unfused"] = report_plan(found.unfused);
  result["placement"] = report_placement(found.placement);
  return result;
}

nb::dict report_tuning(const ModelSource& model, const EngineOptions& options, Progress& progress) {
  const TuneResult found = without_gil([&] {
    return tune(model, {options.device, options.base, progress.callback()});
  });
  nb::list products;
  for (const TunedProduct& product : found.products) {
    nb::dict row;
    row["rows"] = product.rows;
    row["columns"] = product.columns;
    row["format"] = product.format;
    row["batch"] = product.batch;
    row["variant"] = product.variant;
    row["usual_seconds"] = product.usual_seconds;
    row["seconds"] = product.seconds;
    products.append(row);
  }
  nb::dict result;
  result["device_description"] = found.device_description;
  result["notes"] = found.notes;
  result["file"] = nb::str(nb::cast(found.file));
  result["products"] = products;
  return result;
}

}  // namespace

void bind_planning(nb::module_& module) {
  nb::class_<ExplainOptions>(module, "ExplainOptions")
      .def(nb::init<>())
      .def_rw("engine", &ExplainOptions::engine)
      .def_rw("batch", &ExplainOptions::batch)
      .def_rw("prompt_tokens", &ExplainOptions::prompt_tokens)
      .def_rw("context", &ExplainOptions::context);
  module.def("explain", &report_explanation);
  module.def("tune", &report_tuning);
}

}  // namespace tare::python
