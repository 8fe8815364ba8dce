// What tare.torch and `tare simulate` use of src/train.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "borrowing.h"
#include "tare/checkpoint_folder.h"
#include "tare/packer.h"
#include "tare/planners.h"
#include "tare/simulate.h"
#include "values.h"

namespace tare::python {
namespace {

void bind_packer(nb::module_& module) {
  using namespace train;
  nb::class_<PackedValues>(module, "PackedValues").def_prop_ro("bytes", &PackedValues::bytes);
  nb::class_<Packer>(module, "Packer")
      .def("__init__", [](Packer* self) { new (self) Packer(Device::kCpu); })
      .def(
          "__init__",
          [](Packer* self, nb::handle allocate) {
            new (self) Packer(Device::kCuda, std::bind_front(borrow_memory, allocate));
          },
          "allocate_on_gpu"_a, nb::keep_alive<1, 2>(), WithoutGil())
      .def(
          "pack",
          [](Packer& self, const ValuesTuple& values, std::string_view codec,
             std::string_view held_as, const ExecutorTuple& executor) {
            return self.pack(values_at(values), codec, dtype_called(held_as),
                             executor_of(executor));
          },
          WithoutGil())
      .def(
          "unpack",
          [](Packer& self, const PackedValues& packed, const ValuesTuple& out,
             const ExecutorTuple& executor) {
            self.unpack(packed, values_at(out), executor_of(executor));
          },
          WithoutGil());
}

/// A frame is an address and a number of bytes.
void bind_codec(nb::module_& module) {
  using comm::Codec;
  nb::class_<Codec>(module, "Codec")
      .def("takes",
           [](Codec& self, std::string_view dtype) { return self.takes(dtype_called(dtype)); })
      .def("capacity", [](Codec& self, std::string_view dtype,
                          std::int64_t count) { return self.capacity(dtype_called(dtype), count); })
      .def(
          "encode",
          [](Codec& self, const ValuesTuple& values, std::uintptr_t frame, size_t bytes,
             const ExecutorTuple& executor) {
            return self.encode(values_at(values), {pointer<std::byte>(frame), bytes},
                               executor_of(executor).stream);
          },
          WithoutGil())
      .def(
          "decode",
          [](Codec& self, std::uintptr_t frame, size_t bytes, const ValuesTuple& values,
             const ExecutorTuple& executor) {
            self.decode({pointer<std::byte>(frame), bytes}, values_at(values),
                        executor_of(executor).stream);
          },
          WithoutGil());
  module.def("make_codec", &comm::make_codec, "name"_a, "device"_a, WithoutGil());
  module.attr("MAX_FRAME_VALUES") = comm::kMaxFrameValues;
}

void bind_planners(nb::module_& module) {
  using namespace train;
  using Numbers = const std::vector<double>&;
  nb::class_<BatchSize>(module, "BatchSize")
      .def(nb::init<std::int64_t, std::int64_t>(), "tokens"_a, "length"_a)
      .def_ro("tokens", &BatchSize::tokens)
      .def_ro("length", &BatchSize::length);
  nb::enum_<Holding>(module, "Holding")
      .value("keep", Holding::kKeep)
      .value("pack", Holding::kPack)
      .value("recompute", Holding::kRecompute);
  nb::class_<BlockUse>(module, "BlockUse")
      .def(nb::init<>())
      .def_rw("kept_bytes", &BlockUse::kept_bytes)
      .def_rw("packed_bytes", &BlockUse::packed_bytes, nb::for_setter("value"_a.none()))
      .def_rw("input_bytes", &BlockUse::input_bytes, nb::for_setter("value"_a.none()))
      .def_rw("forward_seconds", &BlockUse::forward_seconds)
      .def_rw("pack_seconds", &BlockUse::pack_seconds);
  using Uses = std::vector<BlockUse>;
  nb::class_<ActivationPlanner>(module, "ActivationPlanner")
      .def(nb::init<int, std::int64_t>(), "blocks"_a, "budget"_a)
      .def("observe", [](ActivationPlanner& self, BatchSize size,
                         const Uses& blocks) { self.observe(size, blocks); })
      .def("plan", &ActivationPlanner::plan);
  nb::class_<StagePlanner>(module, "StagePlanner")
      .def(nb::init<Split>(), "split"_a)
      .def("observe",
           [](StagePlanner& self, BatchSize size, Numbers seconds) { self.observe(size, seconds); })
      .def("plan", [](StagePlanner& self, const std::vector<BatchSize>& microbatches,
                      Numbers move_seconds) { return self.plan(microbatches, move_seconds); });
  nb::class_<RankBalancer>(module, "RankBalancer")
      .def(nb::init<int>(), "ranks"_a)
      .def("observe",
           [](RankBalancer& self, Numbers work, Numbers seconds) { self.observe(work, seconds); })
      .def("assign", [](RankBalancer& self, Numbers work) { return self.assign(work); });
  module.def("place_experts",
             [](Numbers loads, std::vector<int> placement, int ranks, double tolerance) {
               return place_experts(loads, std::move(placement), ranks, tolerance);
             });
}

void bind_simulator(nb::module_& module) {
  using namespace train;
  nb::class_<ModelShape>(module, "ModelShape")
      .def(nb::init<double, double, int, int>(), "parameters"_a, "active_parameters"_a, "layers"_a,
           "attention_width"_a)
      .def_ro("parameters", &ModelShape::parameters)
      .def_ro("active_parameters", &ModelShape::active_parameters)
      .def_ro("layers", &ModelShape::layers)
      .def_ro("attention_width", &ModelShape::attention_width);
  module.def("model_shape", &model_shape, WithoutGil());
  nb::class_<CodecSpeed>(module, "CodecSpeed")
      .def_ro("name", &CodecSpeed::name)
      .def_ro("share", &CodecSpeed::share)
      .def_rw("encode", &CodecSpeed::encode)
      .def_rw("decode", &CodecSpeed::decode)
      .def_rw("add", &CodecSpeed::add)
      .def_ro("device", &CodecSpeed::device);
  module.def(
      "measure_codec",
      [](std::string_view name, std::string_view dtype, Device device) {
        return measure_codec(name, dtype_called(dtype), device);
      },
      WithoutGil());
  nb::class_<Cluster>(module, "Cluster")
      .def(nb::init<>())
      .def_rw("gpus", &Cluster::gpus)
      .def_rw("gpus_per_node", &Cluster::gpus_per_node)
      .def_rw("flops", &Cluster::flops)
      .def_rw("gpu_bandwidth", &Cluster::gpu_bandwidth)
      .def_rw("node_bandwidth", &Cluster::node_bandwidth)
      .def_rw("latency", &Cluster::latency)
      .def_rw("message_seconds", &Cluster::message_seconds);
  nb::class_<TrainingJob>(module, "TrainingJob")
      .def(nb::init<ModelShape>())
      .def_rw("tokens", &TrainingJob::tokens)
      .def_rw("length", &TrainingJob::length)
      .def_rw("gradient_bytes", &TrainingJob::gradient_bytes)
      .def_rw("bucket_bytes", &TrainingJob::bucket_bytes)
      .def_rw("is_sharded", &TrainingJob::is_sharded);
  module.def("simulate",
             [](const TrainingJob& job, const Cluster& cluster, const CodecSpeed& codec) {
               return list_of(simulate(job, cluster, codec), [&](const StepPrediction& step) {
                 return record("gpus"_a = cluster.gpus, "codec"_a = codec.name,
                               "algorithm"_a = name_of(step.algorithm), "seconds"_a = step.seconds,
                               "compute_seconds"_a = step.compute_seconds,
                               "communication_seconds"_a = step.communication_seconds);
               });
             });
}

}  // namespace

void bind_training(nb::module_& module) {
  bind_packer(module);
  bind_codec(module);
  bind_planners(module);
  bind_simulator(module);
  using train::CheckpointFolder;
  nb::class_<CheckpointFolder>(module, "CheckpointFolder")
      .def(nb::init<const std::filesystem::path&, bool>(), "destination"_a, "replace"_a)
      .def_prop_ro("path", &CheckpointFolder::path)
      .def("commit", &CheckpointFolder::commit, WithoutGil());
}

}  // namespace tare::python
