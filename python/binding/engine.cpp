#include "tare/engine.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unordered_map.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <nanobind/stl/map.h>
#include <cstdint>
#include <memory>
#include <new>
#include <string>
#include <vector>

#include "binding.h"
#include "tare/parallel.h"

namespace tare::python {
namespace {

/// A shared_ptr that nanobind made would take the GIL to release it: on the engine's thread, which
/// a destructor that holds the GIL may be joining.
struct SharedNotifier {
  std::shared_ptr<Notifier> notifier = std::make_shared<Notifier>();
};

void bind_options(nb::module_& module) {
  nb::enum_<Device>(module, "Device")
      .value("auto", Device::kAuto)
      .value("cpu", Device::kCpu)
      .value("cuda", Device::kCuda);
  nb::enum_<KvProfile> profiles(module, "KvProfile");
  for (int index = 0; const std::string_view name : kKvProfileNames) {
    profiles.value(std::string(name).c_str(), static_cast<KvProfile>(index++));
  }
  nb::enum_<Weights>(module, "Weights")
      .value("lossless", Weights::kLossless)
      .value("dense", Weights::kDense);
  nb::enum_<KvFormat>(module, "KvFormat")
      .value("exact", KvFormat::kExact)
      .value("fp8", KvFormat::kFp8)
      .value("int4", KvFormat::kInt4)
      .value("pq", KvFormat::kPq);
  nb::enum_<Draft>(module, "Draft")
      .value("auto", Draft::kAuto)
      .value("none", Draft::kNone)
      .value("ngram", Draft::kNgram)
      .value("self", Draft::kSelf);
  nb::enum_<WeightType>(module, "WeightType")
      .value("auto", WeightType::kAuto)
      .value("bf16", WeightType::kBF16);
  nb::enum_<ModelTask>(module, "ModelTask")
      .value("auto", ModelTask::kAuto)
      .value("generate", ModelTask::kGenerate)
      .value("embed", ModelTask::kEmbed)
      .value("rerank", ModelTask::kRerank);
  nb::class_<DeviceOptions>(module, "DeviceOptions")
      .def(nb::init<>())
      .def_rw("device", &DeviceOptions::device)
      .def_rw("threads", &DeviceOptions::threads)
      .def_rw("weights", &DeviceOptions::weights)
      .def_rw("gpu", &DeviceOptions::gpu)
      .def_rw("gpu_memory", &DeviceOptions::gpu_memory)
      .def_rw("deterministic", &DeviceOptions::deterministic);
  nb::class_<EngineOptions>(module, "EngineOptions")
      .def(nb::init<>())
      .def_rw("device", &EngineOptions::device)
      .def_rw("base", &EngineOptions::base)
      .def_rw("ranks", &EngineOptions::ranks)
      .def_rw("rank_timeout", &EngineOptions::rank_timeout)
      .def_rw("kv", &EngineOptions::kv)
      .def_rw("kv_exact_layers", &EngineOptions::kv_exact_layers)
      .def_rw("kv_calibration", &EngineOptions::kv_calibration)
      .def_rw("draft", &EngineOptions::draft)
      .def_rw("dtype", &EngineOptions::dtype)
      .def_rw("task", &EngineOptions::task)
      .def_rw("lora", &EngineOptions::lora)
      .def_rw("max_context", &EngineOptions::max_context)
      .def_rw("max_sequences", &EngineOptions::max_sequences)
      .def_rw("step_tokens", &EngineOptions::step_tokens)
      .def_rw("kv_bytes", &EngineOptions::kv_bytes)
      .def_rw("memory_fraction", &EngineOptions::memory_fraction)
      .def_rw("prefix_cache", &EngineOptions::prefix_cache);
  nb::class_<RandomModel>(module, "RandomModel").def(nb::init<std::string>());
}

void bind_state(nb::module_& module) {
  nb::class_<EngineInfo>(module, "EngineInfo")
      .def_ro("device", &EngineInfo::device)
      .def_ro("device_description", &EngineInfo::device_description)
      .def_ro("notes", &EngineInfo::notes)
      .def_ro("weight_bytes", &EngineInfo::weight_bytes)
      .def_ro("draft_bytes", &EngineInfo::draft_bytes)
      .def_ro("dense_bytes", &EngineInfo::dense_bytes)
      .def_ro("kv_bytes_per_token", &EngineInfo::kv_bytes_per_token)
      .def_ro("context", &EngineInfo::context)
      .def_ro("vocabulary", &EngineInfo::vocabulary)
      .def_ro("page_tokens", &EngineInfo::page_tokens)
      .def_ro("end_tokens", &EngineInfo::end_tokens)
      .def_ro("stop_strings", &EngineInfo::stop_strings)
      .def_ro("task", &EngineInfo::task)
      .def_ro("embedding_width", &EngineInfo::embedding_width)
      .def_ro("adapters", &EngineInfo::adapters)
      .def_ro("adapter_bytes", &EngineInfo::adapter_bytes)
      .def_ro("image_token", &EngineInfo::image_token)
      .def_ro("image_cell", &EngineInfo::image_cell)
      .def_ro("image_side", &EngineInfo::image_side)
      .def_ro("load_seconds", &EngineInfo::load_seconds);
  nb::class_<EngineStats>(module, "EngineStats")
      .def_ro("queued", &EngineStats::queued)
      .def_ro("running", &EngineStats::running)
      .def_ro("used_pages", &EngineStats::used_pages)
      .def_ro("cached_pages", &EngineStats::cached_pages)
      .def_ro("total_pages", &EngineStats::total_pages)
      .def_ro("steps", &EngineStats::steps)
      .def_ro("prompt_tokens", &EngineStats::prompt_tokens)
      .def_ro("cached_tokens", &EngineStats::cached_tokens)
      .def_ro("generated_tokens", &EngineStats::generated_tokens)
      .def_ro("drafted_tokens", &EngineStats::drafted_tokens)
      .def_ro("accepted_tokens", &EngineStats::accepted_tokens)
      .def_ro("preemptions", &EngineStats::preemptions)
      .def_ro("failure", &EngineStats::failure);
}

}  // namespace

void bind_requests(nb::module_& module) {
  nb::class_<SharedNotifier>(module, "Notifier")
      .def(nb::init<>())
      .def("fileno", [](SharedNotifier& self) { return self.notifier->descriptor(); })
      .def("take", [](SharedNotifier& self) { return self.notifier->take(); });
  nb::class_<Sampling>(module, "Sampling")
      .def_rw("temperature", &Sampling::temperature)
      .def_rw("top_k", &Sampling::top_k)
      .def_rw("top_p", &Sampling::top_p)
      .def_rw("min_p", &Sampling::min_p)
      .def_rw("repetition_penalty", &Sampling::repetition_penalty)
      .def_rw("presence_penalty", &Sampling::presence_penalty)
      .def_rw("frequency_penalty", &Sampling::frequency_penalty)
      .def_rw("logit_bias", &Sampling::logit_bias)
      .def_rw("seed", &Sampling::seed);
  nb::class_<Request>(module, "Request")
      .def(nb::init<>())
      .def_rw("prompt", &Request::prompt)
      .def_rw("max_tokens", &Request::max_tokens)
      .def_rw("min_tokens", &Request::min_tokens)
      .def_rw("sampling", &Request::sampling)
      .def_rw("stop_tokens", &Request::stop_tokens)
      .def_rw("ignore_eos", &Request::ignore_eos)
      .def_rw("token_limit", &Request::token_limit)
      .def_rw("logprobs", &Request::logprobs)
      .def_rw("prompt_logprobs", &Request::prompt_logprobs)
      .def_rw("cache_salt", &Request::cache_salt)
      .def_rw("kv_floor", &Request::kv_floor)
      .def_rw("masked", &Request::masked)
      .def_rw("open_prompt", &Request::open_prompt)
      .def_rw("notify_seconds", &Request::notify_seconds)
      .def_rw("group", &Request::group)
      .def_rw("priority", &Request::priority)
      .def_rw("lora", &Request::lora)
      .def_rw("instruction_tokens", &Request::instruction_tokens)
      .def_rw("pair_start", &Request::pair_start)
      .def("add_image",
           [](Request& self, int width, int height, const nb::bytes& pixels) {
             const auto* first = static_cast<const uint8_t*>(pixels.data());
             self.images.push_back({width, height, {first, first + pixels.size()}});
           })
      .def_prop_ro("image_count", [](const Request& self) { return self.images.size(); })
      .def("notify", [](Request& self, const SharedNotifier& to) { self.notifier = to.notifier; });
  nb::enum_<FinishReason>(module, "FinishReason")
      .value("none", FinishReason::kNone)
      .value("stop", FinishReason::kStop)
      .value("length", FinishReason::kLength)
      .value("cancelled", FinishReason::kCancelled)
      .value("failed", FinishReason::kFailed);
  nb::class_<Usage>(module, "Usage")
      .def_ro("prompt_tokens", &Usage::prompt_tokens)
      .def_ro("cached_tokens", &Usage::cached_tokens)
      .def_ro("generated_tokens", &Usage::generated_tokens)
      .def_ro("drafted_tokens", &Usage::drafted_tokens)
      .def_ro("accepted_tokens", &Usage::accepted_tokens)
      .def_ro("first_token_seconds", &Usage::first_token_seconds)
      .def_ro("decode_seconds", &Usage::decode_seconds);
  nb::class_<TokenScore>(module, "TokenScore")
      .def_ro("token", &TokenScore::token)
      .def_ro("logprob", &TokenScore::logprob);
  nb::class_<Logprobs>(module, "Logprobs")
      .def_ro("chosen", &Logprobs::chosen)
      .def_ro("alternatives", &Logprobs::alternatives);
  nb::class_<Output>(module, "Output")
      .def_ro("tokens", &Output::tokens)
      .def_ro("logprobs", &Output::logprobs)
      .def_ro("prompt_logprobs", &Output::prompt_logprobs)
      .def_ro("finish_reason", &Output::finish_reason)
      .def_ro("error", &Output::error)
      .def_ro("error_kind", &Output::error_kind)
      .def_ro("usage", &Output::usage)
      .def_prop_ro("embedding", [](const Output& self) {
        return nb::bytes(self.embedding.data(), self.embedding.size() * sizeof(float));
      });
  nb::class_<Generation>(module, "Generation")
      .def_prop_ro("id", &Generation::id)
      .def("poll", &Generation::poll)
      .def("cancel", &Generation::cancel)
      .def("append",
           [](Generation& self, const std::vector<Token>& tokens) { self.append(tokens); })
      .def("close_prompt", &Generation::close_prompt)
      .def("supply_mask", [](Generation& self, const nb::bytes& words) {
        self.supply_mask(
            {static_cast<const uint32_t*>(words.data()), words.size() / sizeof(uint32_t)});
      });
}

void bind_engine(nb::module_& module) {
  using Floats = nb::ndarray<float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

  bind_options(module);
  bind_state(module);
  module.def("follow", &follow, "model"_a, "options"_a, WithoutGil());
  nb::class_<Engine>(module, "Engine")
      .def(
          "__init__",
          [](Engine* self, const ModelSource& model, EngineOptions options, Progress& progress) {
            options.on_progress = progress.callback();
            new (self) Engine(model, options);
          },
          "model"_a, "options"_a, "progress"_a, WithoutGil())
      .def_prop_ro("info", &Engine::info, nb::rv_policy::copy)
      .def("stats", &Engine::stats, WithoutGil())
      .def("submit", &Engine::submit, WithoutGil())
      .def("generate", &Engine::generate, WithoutGil())
      .def(
          "logits",
          [](Engine& self, const std::vector<Token>& tokens, const Floats& into, Progress& progress,
             KvProfile floor, const std::string& lora, const std::optional<Request>& images_of) {
            self.logits(
                tokens, {into.data(), into.size()}, floor, [&] { progress.callback()(0, 0); }, lora,
                images_of ? images_of->images : std::vector<Image>());
          },
          "tokens"_a, "into"_a.noconvert(), "progress"_a, "kv_floor"_a = KvProfile::kLossless,
          "lora"_a = "", "images_of"_a = nb::none(), WithoutGil())
      .def(
          "embed",
          [](Engine& self, std::vector<Request> texts, const Floats& into, Progress& progress) {
            self.embed(std::move(texts), {into.data(), into.size()},
                       [&] { progress.callback()(0, 0); });
          },
          "texts"_a, "into"_a.noconvert(), "progress"_a, WithoutGil());
}

}  // namespace tare::python
