#include "tare/tune.h"

#include <bit>

#include "compiler/tuner.h"
#include "llm/runtime/source.h"

namespace tare {

TuneResult tune(const ModelSource& source, const TuneOptions& options) {
  const Model model = open_source(source, {.base = options.base});
  const auto [device, notes] = dev::open(options.device);
  TuneResult result{device->description(), notes, Tuning::file_for(*device)};
  Tuning tuning = Tuning::load(*device);
  tuning.save(*device);  // A cache that cannot be written should say so before the work.

  const int tokens = device->costs().most_rows;
  int64_t done = 0;
  const auto report = [&](int buckets) {
    if (options.on_progress) options.on_progress(done += buckets, std::bit_width<unsigned>(tokens));
  };
  const Plan plan(model.graph, *device, true);
  LoadedWeights weights(*device, plan.nodes,
                        {.weights = options.device.weights,
                         .on_progress = [&](int64_t /*done*/, int64_t /*total*/) { report(0); }});
  // A CPU is rarely asked for the logits of many rows.
  const int outputs = device->kind() == Device::kCpu ? 64 : 256;
  result.products =
      Tuner(*device, plan, weights, {tokens, outputs}).run(tuning, [&](int) { report(1); });
  tuning.save(*device);
  return result;
}

}  // namespace tare
