// Lossy conversion.
#include "tare/convert.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "binding.h"

namespace tare::python {

void bind_conversion(nb::module_& module) {
  nb::enum_<LossyFormat>(module, "LossyFormat")
      .value("int8", LossyFormat::kInt8)
      .value("int4", LossyFormat::kInt4)
      .value("sparse", LossyFormat::kSparse)
      .value("binary", LossyFormat::kBinary)
      .value("none", LossyFormat::kNone);
  nb::class_<CalibrationOptions>(module, "CalibrationOptions")
      .def_rw("text", &CalibrationOptions::text)
      .def_rw("prefix", &CalibrationOptions::prefix)
      .def_rw("tokens", &CalibrationOptions::tokens)
      .def_rw("held_out_tokens", &CalibrationOptions::held_out_tokens);
  nb::class_<ConvertOptions>(module, "ConvertOptions")
      .def(nb::init<>())
      .def_rw("format", &ConvertOptions::format)
      .def_rw("sparsity", &ConvertOptions::sparsity)
      .def_rw("block", &ConvertOptions::block)
      .def_rw("calibration", &ConvertOptions::calibration)
      .def_rw("device", &ConvertOptions::device)
      .def_rw("resident_bytes", &ConvertOptions::resident_bytes)
      .def_rw("base", &ConvertOptions::base)
      .def_rw("lora", &ConvertOptions::lora)
      .def_rw("force", &ConvertOptions::force);
  nb::class_<ConvertedQuality>(module, "ConvertedQuality")
      .def_ro("tokens", &ConvertedQuality::tokens)
      .def_ro("kl", &ConvertedQuality::kl)
      .def_ro("top1_agreement", &ConvertedQuality::top1_agreement)
      .def_prop_ro("is_too_damaged", &ConvertedQuality::is_too_damaged);
  nb::class_<ConvertReport>(module, "ConvertReport")
      .def_ro("weights", &ConvertReport::weights)
      .def_ro("source_bytes", &ConvertReport::source_bytes)
      .def_ro("held_bytes", &ConvertReport::held_bytes)
      .def_ro("stored_bytes", &ConvertReport::stored_bytes)
      .def_ro("calibration_tokens", &ConvertReport::calibration_tokens)
      .def_ro("quality", &ConvertReport::quality)
      .def_ro("notes", &ConvertReport::notes)
      .def_prop_ro("bits_per_weight", &ConvertReport::bits_per_weight);
  // The callback takes the GIL, which also gives Python its chance to raise on a signal.
  module.def(
      "convert",
      [](const std::filesystem::path& source, const std::filesystem::path& destination,
         ConvertOptions options, decltype(ConvertOptions::on_progress) on_progress) {
        options.on_progress = std::move(on_progress);
        return convert(source, destination, options);
      },
      "source"_a, "destination"_a, "options"_a, "on_progress"_a, WithoutGil());
}

}  // namespace tare::python
