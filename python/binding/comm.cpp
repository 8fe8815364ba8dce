// Communicator, and transports written in Python. The GIL is held only while one of those runs.
#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <mutex>

#include "binding.h"
#include "tare/bench_collectives.h"
#include "tare/collectives.h"
#include "tare/cuda_libraries.h"
#include "tare/round_trip.h"
#include "values.h"

namespace tare::python {
namespace {

using namespace comm;

using Array = nb::ndarray<>;
using Tensor = std::variant<ValuesTuple, Array>;
using Counts = std::vector<std::int64_t>;

std::uintptr_t address_of(const void* data) { return reinterpret_cast<std::uintptr_t>(data); }

Values values_of(const Tensor& tensor, Device device) {
  if (const auto* tuple = std::get_if<ValuesTuple>(&tensor)) return values_at(*tuple);
  const auto& array = std::get<Array>(tensor);
  if ((array.device_type() == nb::device::cuda::value) != (device == Device::kCuda)) {
    throw Error("the array is not in the memory of the communicator's device");
  }
  // A copy, which nanobind would make of another, could not be written back.
  std::int64_t count = 1;
  for (size_t axis = array.ndim(); axis-- > 0 && array.size() > 0; count *= array.shape(axis)) {
    if (array.shape(axis) > 1 && array.stride(axis) != count) {
      throw Error("the array is not contiguous");
    }
  }
  constexpr std::array kPrefixes = {"I", "U", "F", "?", "BF", "C"};  // By DLPack's codes.
  const nb::dlpack::dtype type = array.dtype();
  return {array.data(),
          type.code < kPrefixes.size()
              ? dtype_called(kPrefixes[type.code] + std::to_string(type.bits))
              : DType::kU8,
          static_cast<std::int64_t>(array.size())};
}

Recipe algorithm_called(std::string_view name) {
  for (const Recipe recipe :
       {Recipe::kAuto, Recipe::kOneShot, Recipe::kTwoShot, Recipe::kTwoLevel, Recipe::kNative}) {
    if (name == name_of(recipe)) return recipe;
  }
  throw Error("no algorithm is called '" + std::string(name) +
              "'; there are auto, one-shot, two-shot, two-level and native");
}

/// A Python object that any thread may drop.
class Held {
 public:
  explicit Held(nb::object object) : object_(object.release()) {}
  Held(const Held&) = delete;
  Held& operator=(const Held&) = delete;

  ~Held() {
    if (!nb::is_alive()) return;
    const nb::gil_scoped_acquire gil;
    object_.dec_ref();
  }

  const nb::handle* operator->() const { return &object_; }

 private:
  nb::handle object_;
};

class PythonTransfer final : public Transfer {
 public:
  explicit PythonTransfer(nb::object transfer) : transfer_(std::move(transfer)) {}

  std::vector<int> wait(Seconds timeout) override {
    const nb::gil_scoped_acquire gil;
    return nb::cast<std::vector<int>>(transfer_->attr("wait")(timeout.count()));
  }

 private:
  Held transfer_;
};

/// Calls an object that has the members of GlooTransport, in tare/torch/distributed/transport.py.
class PythonTransport final : public Transport {
 public:
  explicit PythonTransport(const nb::object& transport)
      : transport_(transport),
        traits_{nb::cast<std::string>(transport.attr("name")),
                nb::cast<int>(transport.attr("rank")), nb::cast<int>(transport.attr("size")),
                nb::cast<Device>(transport.attr("device")),
                nb::cast<bool>(transport.attr("short_messages"))} {
    for (const nb::handle pair : transport.attr("natives")) {
      natives_.emplace_back(nb::cast<std::string>(pair[0]),
                            dtype_called(nb::cast<std::string>(pair[1])));
    }
  }

  [[nodiscard]] Traits traits() const override { return traits_; }

  std::unique_ptr<Transfer> start(std::span<const Message> sends, std::span<const Message> receives,
                                  CUstream_st* stream) override {
    const nb::gil_scoped_acquire gil;
    const auto tuple_of = [](const Message& message) {
      const auto& [peer, data, bytes] = message;
      return std::tuple(peer, address_of(data), bytes);
    };
    return std::make_unique<PythonTransfer>(transport_->attr("start")(
        list_of(sends, tuple_of), list_of(receives, tuple_of), address_of(stream)));
  }

  [[nodiscard]] bool has_native(Operation operation, DType dtype) const override {
    return std::ranges::any_of(natives_, [&](const auto& native) {
      return native.second == dtype && native.first == name_of(operation);
    });
  }

  std::unique_ptr<Transfer> start_native(const Collective& collective,
                                         CUstream_st* stream) override {
    const nb::gil_scoped_acquire gil;
    const auto tuple_of = [](const Values& values) {
      return ValuesTuple{address_of(values.data), name_of(values.dtype), values.count};
    };
    return std::make_unique<PythonTransfer>(transport_->attr("start_native")(
        name_of(collective.operation), tuple_of(collective.in), tuple_of(collective.out),
        collective.root, address_of(stream)));
  }

 private:
  Held transport_;
  Traits traits_;
  std::vector<std::pair<std::string, DType>> natives_;
};

std::shared_ptr<Transport> transport_of(const nb::object& transport) {
  if (nb::isinstance<Transport>(transport)) return nb::cast<std::shared_ptr<Transport>>(transport);
  return std::make_shared<PythonTransport>(transport);
}

struct SharedCommunicator : Communicator {
  using Communicator::Communicator;
  std::mutex in_use;
};

/// Binds call(communicator, tensors..., options, extras...), with the options as keywords.
template <class... Arguments, class Call, class... Names>
void bind_operation(nb::class_<SharedCommunicator>& type, const char* name, Call call,
                    const Names&... names) {
  type.def(
      name,
      [call](SharedCommunicator& self, const Tensor& input, const Arguments&... arguments,
             std::string_view codec, std::string_view recipe, float scale,
             const std::optional<Tensor>& residual, std::uintptr_t stream) {
        const Values values = values_of(input, self.device());
        CallOptions options{codec, algorithm_called(recipe), scale, nullptr,
                            pointer<CUstream_st>(stream)};
        if (residual) {
          const Values kept = values_of(*residual, self.device());
          if (kept.dtype != DType::kF32 || kept.count != values.count) {
            throw Error("the residual must be one F32 for each value of the input");
          }
          options.residual = static_cast<float*>(kept.data);
        }
        const ReleasedGil released;
        const std::scoped_lock lock(self.in_use);
        return call(self, values, options, arguments...);
      },
      "values"_a.noconvert(), names..., nb::kw_only(), "codec"_a = "auto", "recipe"_a = "auto",
      "scale"_a = 1.0F, "residual"_a.noconvert() = nb::none(), "stream"_a = 0);
}

void bind_communicator(nb::module_& module) {
  nb::class_<SharedCommunicator> type(module, "Communicator", nb::is_weak_referenceable());
  type.def(
          "__init__",
          [](SharedCommunicator* self, const nb::object& transport, Device device, double timeout,
             const std::string& name, const std::string& node, bool ordered_sums,
             std::int64_t slice_values) {
            const std::shared_ptr<Transport> native = transport_of(transport);
            const ReleasedGil released;
            new (self) SharedCommunicator(
                native, {device, Seconds(timeout), name, node, ordered_sums, slice_values, {}});
          },
          "transport"_a, nb::kw_only(), "device"_a = Device::kAuto, "timeout"_a = 600.0,
          "name"_a = "world", "node"_a = "", "ordered_sums"_a = true, "slice_values"_a = 0)
      .def_prop_ro("rank", [](const SharedCommunicator& self) { return self.rank(); })
      .def_prop_ro("size", [](const SharedCommunicator& self) { return self.size(); })
      .def_prop_ro("device", [](const SharedCommunicator& self) { return self.device(); })
      .def(
          "barrier",
          [](SharedCommunicator& self) {
            const std::scoped_lock lock(self.in_use);
            self.barrier();
          },
          WithoutGil());

  using Self = Communicator&;
  using In = const Values&;
  using Options = const CallOptions&;
  bind_operation(type, "all_reduce",
                 [](Self self, In in, Options options) { return self.all_reduce(in, options); });
  for (const auto& [name, method] : {std::pair{"reduce_scatter", &Communicator::reduce_scatter},
                                     {"all_gather", &Communicator::all_gather}}) {
    bind_operation<Tensor, Counts>(
        type, name,
        [method = method](Self self, In in, Options options, const Tensor& out,
                          const Counts& counts) {
          return (self.*method)(in, values_of(out, self.device()), options, counts);
        },
        "out"_a.noconvert(), "counts"_a = Counts());
  }
  bind_operation<Tensor, Counts, Counts>(
      type, "all_to_all",
      [](Self self, In in, Options options, const Tensor& out, const Counts& sent,
         const Counts& received) {
        return self.all_to_all(in, values_of(out, self.device()), options, sent, received);
      },
      "out"_a.noconvert(), "send_counts"_a = Counts(), "receive_counts"_a = Counts());
  for (const auto& [name, method] : {std::pair{"broadcast", &Communicator::broadcast},
                                     {"send", &Communicator::send},
                                     {"receive", &Communicator::receive}}) {
    bind_operation<int>(
        type, name,
        [method = method](Self self, In in, Options options, int rank) {
          return (self.*method)(in, rank, options);
        },
        "rank"_a);
  }
}

struct SharedScheduler {
  explicit SharedScheduler(SharedCommunicator& shared) : group(shared), scheduler(shared) {}

  SharedCommunicator& group;
  TripScheduler scheduler;
};

/// One dispatch and combine. `job` has the methods prepare_thread, pack, work and unpack.
std::tuple<int, std::int64_t> dispatch_and_combine(SharedScheduler& self, nb::handle job,
                                                   const Counts& counts, std::int64_t width,
                                                   std::string_view codec, int chunks,
                                                   std::uintptr_t stream) {
  const auto calling = [job](const char* method) {
    return [job, method](const auto&... chunk) {
      const nb::gil_scoped_acquire gil;
      job.attr(method)(nb::cast(chunk, nb::rv_policy::copy)...);
    };
  };
  const auto pack = [&](const Chunk& chunk) {
    const nb::gil_scoped_acquire gil;
    const nb::object memory = job.attr("pack")(nb::cast(chunk, nb::rv_policy::copy));
    const auto [departures, arrivals] = nb::cast<std::tuple<ValuesTuple, ValuesTuple>>(memory);
    return ChunkMemory{values_of(departures, self.group.device()),
                       values_of(arrivals, self.group.device())};
  };
  const ReleasedGil released;
  const std::scoped_lock lock(self.group.in_use);
  const TripOutcome outcome =
      self.scheduler.run({counts, width, pack, calling("work"), calling("unpack"), codec, chunks,
                          calling("prepare_thread"), pointer<CUstream_st>(stream)});
  return {outcome.chunks, outcome.bytes_sent};
}

void bind_dispatch(nb::module_& module) {
  const auto pairs = [](std::vector<RowRange> Chunk::*ranges) {
    return [ranges](const Chunk& self) {
      return list_of(self.*ranges,
                     [](RowRange rows) { return std::tuple(rows.first, rows.count); });
    };
  };
  nb::class_<Chunk>(module, "Chunk")
      .def_ro("index", &Chunk::index)
      .def_prop_ro("departures", pairs(&Chunk::departures))
      .def_prop_ro("arrivals", pairs(&Chunk::arrivals))
      .def_ro("all_arrivals", &Chunk::all_arrivals);
  nb::class_<SharedScheduler>(module, "TripScheduler")
      .def(nb::init<SharedCommunicator&>(), nb::keep_alive<1, 2>())
      .def("run", &dispatch_and_combine, "job"_a, "counts"_a, "width"_a, "codec"_a, "chunks"_a,
           "stream"_a, "Returns the number of chunks, and the bytes sent.");
  module.attr("CHUNKS_BY_SIZE") = kChunksBySize;
  module.def("first_expert", &first_station, "rank"_a, "ranks"_a, "experts"_a);
}

auto report_collectives(const nb::object& transport, Device device,
                        const std::vector<std::string>& operations,
                        const std::vector<std::string>& codecs, const Counts& sizes,
                        std::string_view dtype, std::string_view recipe, int repeats) {
  const std::shared_ptr<Transport> native = transport_of(transport);
  const CollectivesBenchOptions options{
      device, operations, codecs, sizes, dtype_called(dtype), algorithm_called(recipe), repeats};
  const auto timings = without_gil([&] { return bench_collectives(native, options); });
  return list_of(timings, [](const CollectiveTiming& timing) {
    return record("operation"_a = name_of(timing.operation), "bytes"_a = timing.bytes,
                  "codec"_a = timing.codec, "used_codec"_a = timing.used_codec,
                  "recipe"_a = name_of(timing.recipe), "seconds"_a = timing.seconds,
                  "plain_seconds"_a = timing.plain_seconds, "bytes_sent"_a = timing.bytes_sent,
                  "max_error"_a = timing.max_error,
                  "mean_square_error"_a = timing.mean_square_error, "psnr"_a = timing.psnr);
  });
}

}  // namespace

void bind_collectives(nb::module_& module) {
  nb::class_<Transport>(module, "Transport")
      .def_prop_ro("name", [](const Transport& self) { return self.traits().name; })
      .def_prop_ro("rank", [](const Transport& self) { return self.traits().rank; })
      .def_prop_ro("size", [](const Transport& self) { return self.traits().size; });
  module.def("open_mpi", &open_mpi, WithoutGil());
  module.def(
      "open_nccl",
      [](const nb::object& host, double timeout) {
        const std::shared_ptr<Transport> native = transport_of(host);
        return without_gil([&] { return open_nccl(*native, Seconds(timeout)); });
      },
      "host"_a, "timeout"_a = 600.0);
  module.def("prefer_cuda_libraries_in", &prefer_cuda_libraries_in);
  module.def("load_cuda_library", &load_cuda_library);
  module.def("open_threads", &open_threads);
  nb::class_<Outcome>(module, "CollectiveOutcome")
      .def_prop_ro("codec", [](const Outcome& self) { return self.codec; })
      .def_prop_ro("recipe", [](const Outcome& self) { return name_of(self.recipe); })
      .def_ro("bytes_sent", &Outcome::bytes_sent)
      .def_ro("overflows", &Outcome::overflows);
  bind_communicator(module);
  bind_dispatch(module);
  module.def("bench_collectives", &report_collectives, "transport"_a, "device"_a, "operations"_a,
             "codecs"_a, "sizes"_a, "dtype"_a, "recipe"_a, "repeats"_a);
}

}  // namespace tare::python
