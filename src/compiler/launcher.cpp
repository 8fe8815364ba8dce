#include "compiler/launcher.h"

#include <utility>

#include "compiler/fused.h"

namespace tare {

Rows Launcher::rows(Value value) const {
  const Rows all = owner_.rows(value, batch_.size);
  return all.slice(first_ * owner_.plan_.nodes[value.node].rows_each, all.count);
}

NormRopeCall Launcher::norm_rope(int index) const {
  const Launcher at(owner_, batch_, launch_, index, first_);
  return at.node().kernel.as<fused::NormRope>()->call(at);
}

void Launcher::multiply(MatmulCall call) const {
  call.prefill_rows = prefill_rows();
  if (launch_.prologue) {
    const NormRopeCall norm = norm_rope(*launch_.prologue);
    const bool is_done = std::exchange(owner_.early_norm_, -1) == *launch_.prologue;
    // Adapters read the norm's result too.
    if (!is_done && batch_.adapters == nullptr &&
        owner_.plan_.fuses_prologue(launch_, norm.x.count, call.prefill_rows > 0)) {
      call.x = norm.x;
      call.norm = {norm.norm_weights, norm.epsilon};
    } else if (!is_done && !launch_.repeats_prologue) {
      kernels::norm_rope(device(), {&norm, 1});
    }
  }
  MatmulArguments arguments = arguments_of(call);
  if (const PackedUpdates* updates = owner_.weights_.updates(index_); updates && batch_.adapters) {
    const int32_t* adapters = node().outputs_only ? batch_.output_adapters : batch_.adapters;
    arguments.addend =
        updates->multiply(call.x, adapters, static_cast<int>(node().matrix->shape[0]),
                          owner_.update_scratch_.as<float>());
  }
  if (owner_.observer_) owner_.observer_(*node().matrix, call.x, arguments.routing);
  const auto packed = matrix();
  arguments.variant = owner_.tuning_.variant_for(*packed, arguments);
  if (const std::optional<int> norm = next_norm(); !norm) {
    packed->run(arguments);
  } else if (packed->run_before(arguments, norm_rope(*norm))) {
    owner_.early_norm_ = *norm;
  }
}

std::optional<int> Launcher::next_norm() const {
  if (&launch_ == &owner_.plan_.launches.back()) return std::nullopt;
  const Plan::Launch& next = *std::next(&launch_);
  const bool follows = next.prologue && !next.repeats_prologue &&
                       owner_.plan_.nodes[*next.prologue].inputs[0].node == index_;
  return follows ? next.prologue : std::nullopt;
}

}  // namespace tare
