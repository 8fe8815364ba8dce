#include "compiler/executable.h"

#include <algorithm>
#include <utility>

#include "compiler/launcher.h"
#include "compiler/ops.h"
#include "compiler/tuner.h"
#include "core/error.h"

namespace tare {
namespace {

/// A smaller matrix takes hardly longer than its launch, whatever the variant.
constexpr int64_t kLeastTunedWeights = 1 << 20;

}  // namespace

Executable::Executable(dev::Device& device, const Graph& graph, const LoadOptions& options)
    : device_(device),
      plan_(graph, device, options.fuse),
      weights_(device, plan_.nodes, options),
      tuning_(Tuning::load(device)),
      tunes_(device.is_gpu() && !options.resident_bytes),
      observer_(options.observer) {}

bool Executable::is_recordable() const {
  const auto waits = [](const PlanNode& node) { return node.kernel.traits().waits; };
  return !observer_ && weights_.is_resident() && std::ranges::none_of(plan_.nodes, waits);
}

void Executable::tune(int rows, int outputs) {
  const Tuner tuner(device_, plan_, weights_, {rows, outputs, kLeastTunedWeights});
  if (tuner.is_covered_by(tuning_)) return;
  tuning_ = Tuning::load(device_);  // A draft's model, or another process, may have added to it.
  try {
    tuner.run(tuning_);
    tuning_.save(device_);
  } catch (const Error& error) {
    // Neither the memory to time kernels nor a cache for the choices is needed to run.
    if (error.kind() == ErrorKind::kDevice) throw;
  }
}

void Executable::reserve(int rows, int outputs) {
  if (std::exchange(tunes_, false)) tune(rows, outputs);
  slots_.clear();
  for (const Plan::Slot& slot : plan_.slots) {
    slots_.push_back(device_.allocate((slot.outputs_only ? outputs : rows) * slot.row_bytes()));
  }
  if (const int64_t bytes = plan_.update_bytes(rows, outputs))
    update_scratch_ = device_.allocate(bytes);
}

void Executable::launch(const Batch& batch, size_t begin, size_t end, int first) {
  for (const Plan::Launch& launch : std::span(plan_.launches).first(end).subspan(begin)) {
    Launcher launcher(*this, batch, launch, launch.nodes[0], first);
    if (launcher.node().items(batch.size) > 0) launcher.node().kernel.launch(launcher);
  }
}

Rows Executable::rows(Value value, const Extent& size) const {
  const PlanNode& node = plan_.nodes[value.node];
  const int count = node.items(size) * node.rows_each;
  if (const int slot = plan_.slot_of[value.node]; slot >= 0) {
    return {slots_[slot].as(), node.dtype, count, node.width, plan_.slots[slot].stride()};
  }
  if (const auto* view = node.kernel.as<fused::Columns>()) {
    return rows(node.inputs[0], size).slice_columns(view->first, node.width);
  }
  float* constant = node.is<op::Constant>() ? weights_.vector(value.node) : nullptr;
  return {constant, node.dtype, count, node.width, 0};
}

}  // namespace tare
