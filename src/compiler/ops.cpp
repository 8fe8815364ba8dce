#include "compiler/ops.h"

#include "compiler/fused.h"
#include "compiler/launcher.h"

namespace tare::op {

void Map::lower(Lowering& plan) const {
  using How = ElementwiseCall::Combine;
  const How how = function == Function::kAdd        ? How::kAdd
                  : function == Function::kMultiply ? How::kMultiply
                                                    : How::kNone;
  plan.add(fused::Elementwise{factor, activation, how});
}

void Reduce::launch(Launcher& at) const {
  kernels::reduce(at.device(), {at.input(0), at.out(), reduction});
}

void Slice::lower(Lowering& plan) const {
  for (int column = first; const Type& part : plan.source().results) {
    plan.add(fused::Columns{column});
    column += part.width();
  }
}

void Linear::lower(Lowering& plan) {
  plan.round_operand(plan.source().matrix->dtype);
  plan.add(fused::Matmul{});
}

void Norm::lower(Lowering& plan) const { plan.add(fused::NormRope{size, epsilon}); }

void LayerNorm::launch(Launcher& at) const {
  kernels::layer_norm(at.device(), {at.input(0), at.out(), at.vector(), epsilon});
}

void Rope::lower(Lowering& plan) const { plan.add(fused::NormRope{head_size}); }

void CacheWrite::lower(Lowering& plan) const {
  using Target = NormRopeCall::Target;
  plan.add(fused::NormRope{.size = head_size,
                           .target = part == kv::Part::kKeys ? Target::kKeys : Target::kValues,
                           .layer = layer});
}

void TopK::launch(Launcher& at) const {
  RouteCall call{at.input(0), at.out(), rule};
  (rule.is_sigmoid ? call.merit_biases : call.expert_scales) = at.vector();
  kernels::route(at.device(), call);
}

void ExpertLinear::lower(Lowering& plan) const {
  plan.round_operand(plan.source().matrix->dtype);
  plan.add(fused::ExpertMatmul{experts, total});
}

void Combine::lower(Lowering& plan) const { plan.add(fused::Combine{experts}); }

}  // namespace tare::op
