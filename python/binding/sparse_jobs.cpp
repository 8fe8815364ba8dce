// Whole jobs on graphs and sparse tensors.
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "dense_rows.h"
#include "tare/collectives.h"
#include "tare/partition.h"
#include "tare/paths.h"
#include "tare/sparse_tensor.h"
#include "tare/temporal.h"

namespace tare::python {
namespace {

void bind_paths(nb::module_& module) {
  nb::enum_<PathMethod>(module, "PathMethod")
      .value("auto", PathMethod::kAuto)
      .value("elimination", PathMethod::kElimination)
      .value("relaxation", PathMethod::kRelaxation);
  nb::class_<PathOptions>(module, "PathOptions")
      .def(nb::init<>())
      .def_rw("directed", &PathOptions::directed)
      .def_rw("unweighted", &PathOptions::unweighted)
      .def_rw("sources", &PathOptions::sources)
      .def_rw("method", &PathOptions::method)
      .def_rw("device", &PathOptions::device);
  module.def(
      "shortest_paths",
      [](const SparseMatrix& graph, const DenseTuple& distances, std::uintptr_t predecessors,
         PathOptions options, Progress& progress) {
        options.on_progress = progress.callback();
        return shortest_paths(graph, dense(distances), pointer<std::int32_t>(predecessors),
                              options);
      },
      WithoutGil());
  module.def("require_host_memory", require_host_memory);
}

/// The weights, and then each factor.
using ModelArrays = std::vector<VectorIn<double>>;

CpModel model_in(const ModelArrays& arrays) {
  CpModel model;
  for (const VectorIn<double>& array : arrays)
    model.factors.emplace_back(array.data(), array.data() + array.size());
  model.weights = std::move(model.factors.at(0));
  model.factors.erase(model.factors.begin());
  return model;
}

Record fit_tensor(const SparseTensor& tensor, std::string_view how, CpOptions options,
                  const ModelArrays& start, const std::shared_ptr<comm::Transport>& transport,
                  Progress& progress) {
  CpModel model = without_gil([&] {
    std::optional<comm::Communicator> ranks;
    comm::CommunicatorOptions on_host;
    on_host.device = Device::kCpu;
    if (transport) options.ranks = &ranks.emplace(transport, on_host);
    if (!start.empty()) options.start = model_in(start);
    options.on_progress = progress.callback();
    if (how == "update") return tensor.update(options.start.value_or(CpModel()), options);
    return how == "complete" ? tensor.complete(options) : tensor.decompose(options);
  });
  nb::list factors;
  for (std::vector<double>& factor : model.factors) factors.append(array_of(std::move(factor)));
  return record("weights"_a = array_of(model.weights), "factors"_a = factors, "fit"_a = model.fit,
                "iterations"_a = model.iterations);
}

void bind_tensors(nb::module_& module) {
  nb::enum_<SparseTensor::Repeats>(module, "Repeats")
      .value("sum", SparseTensor::Repeats::kSum)
      .value("mean", SparseTensor::Repeats::kMean);
  nb::class_<CpOptions>(module, "CpOptions")
      .def(nb::init<>())
      .def_rw("rank", &CpOptions::rank)
      .def_rw("seed", &CpOptions::seed)
      .def_rw("max_iterations", &CpOptions::max_iterations)
      .def_rw("tolerance", &CpOptions::tolerance)
      .def_rw("regularization", &CpOptions::regularization);
  nb::class_<SparseTensor>(module, "SparseTensor")
      .def(
          "__init__",
          [](SparseTensor* self, const std::vector<std::int64_t>& shape, const DenseTuple& indices,
             const DenseTuple& values, SparseTensor::Repeats repeats, const DeviceOptions& device) {
            const ReleasedGil released;
            new (self) SparseTensor(shape, flat(indices), flat(values), repeats, device);
          })
      .def_prop_ro("entries", &SparseTensor::entries)
      .def("bytes", &SparseTensor::bytes)
      .def("has_fibres", &SparseTensor::has_fibres)
      .def(
          "mttkrp",
          [](const SparseTensor& self, int mode, const std::vector<DenseTuple>& factors,
             const DenseTuple& out) {
            std::vector<DenseRows> rows(factors.size());
            std::ranges::transform(factors, rows.begin(), dense);
            self.mttkrp(mode, rows, dense(out));
          },
          WithoutGil())
      .def("fit", fit_tensor, "how"_a, "options"_a, "start"_a, "ranks"_a.none(), "progress"_a);
  module.def("predict_entries", [](const ModelArrays& model, const DenseTuple& indices) {
    return array_of(without_gil([&] { return model_in(model).predict(flat(indices)); }));
  });
}

void bind_partitions(nb::module_& module) {
  module.def("partition", [](const SparseMatrix& graph, int parts) {
    return array_of(without_gil([&] { return partition(graph, parts); }));
  });
  module.def("subgraph", [](const SparseMatrix& graph, const VectorIn<std::int32_t>& owners,
                            int parts, int part) {
    Subgraph own = without_gil([&] { return subgraph(graph, span_in(owners), parts, part); });
    return record("nodes"_a = array_of(std::move(own.nodes)),
                  "positions"_a = array_of(std::move(own.positions)),
                  "entries"_a = arrays_of(std::move(own.entries)),
                  "sent"_a = array_of(std::move(own.sent)), "send_counts"_a = own.send_counts,
                  "receive_counts"_a = own.receive_counts);
  });
  nb::class_<ChangeCoder>(module, "ChangeCoder")
      .def(nb::init<std::int64_t, int, double>())
      .def("encode",
           [](ChangeCoder& self, const DenseTuple& rows) {
             return array_of(without_gil([&] { return self.encode(dense(rows)); }));
           })
      .def("decode",
           [](ChangeCoder& self, const VectorIn<std::uint8_t>& message, const DenseTuple& rows) {
             without_gil([&] { self.decode(span_in(message), dense(rows)); });
           });
}

auto arrays_in(TemporalPlan::Messages messages) {
  return std::tuple(array_of(std::move(messages.others)), array_of(std::move(messages.events)),
                    array_of(std::move(messages.elapsed)));
}

Record advance_history(EventHistory& history, const VectorIn<std::int64_t>& sources,
                       const VectorIn<std::int64_t>& targets, const VectorIn<double>& times,
                       const VectorIn<std::int64_t>& others, std::int64_t step_size) {
  TemporalPlan plan = without_gil([&] {
    return history.advance({span_in(sources), span_in(targets), span_in(times), span_in(others)},
                           step_size);
  });
  const auto moved = [](auto& values) { return array_of(std::move(values)); };
  return record("nodes"_a = moved(plan.nodes), "latest"_a = arrays_in(std::move(plan.latest)),
                "step_starts"_a = plan.step_starts, "updated"_a = moved(plan.updated),
                "updates"_a = arrays_in(std::move(plan.updates)),
                "final_rows"_a = moved(plan.final_rows), "seed_rows"_a = moved(plan.seed_rows),
                "seeds"_a = moved(plan.seeds), "starts"_a = moved(plan.starts),
                "columns"_a = moved(plan.columns), "pair_rows"_a = moved(plan.pair_rows),
                "pair_events"_a = moved(plan.pair_events), "pair_ages"_a = moved(plan.pair_ages),
                "ages"_a = moved(plan.ages));
}

}  // namespace

void bind_sparse_jobs(nb::module_& module) {
  bind_paths(module);
  bind_tensors(module);
  bind_partitions(module);
  nb::class_<EventHistory>(module, "EventHistory")
      .def(nb::init<std::int64_t, int>())
      .def("check",
           [](const EventHistory& self, const VectorIn<std::int64_t>& sources,
              const VectorIn<std::int64_t>& targets, const VectorIn<double>& times,
              const VectorIn<std::int64_t>& others) {
             self.check({span_in(sources), span_in(targets), span_in(times), span_in(others)});
           })
      .def("advance", advance_history)
      .def("latest", [](const EventHistory& self) { return arrays_in(self.latest()); })
      .def_prop_ro("events", &EventHistory::events);
}

}  // namespace tare::python
