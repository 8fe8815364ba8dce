#include "llm/ops/image_ops.h"

#include "compiler/launcher.h"
#include "llm/ops/token_batch.h"

namespace tare::op {
namespace {

constexpr ElementwiseCall::Combine added_if(bool adds) {
  return adds ? ElementwiseCall::Combine::kAdd : ElementwiseCall::Combine::kNone;
}

}  // namespace

void ImageFeatures::launch(Launcher& at) const {
  const Rows x = at.input(0);
  kernels::elementwise(at.device(), {x, at.out()});
  for (const ImageRun& run : dynamic_cast<const TokenBatch&>(at.batch()).image_runs) {
    kernels::elementwise(at.device(), {.a = run.features.slice_columns(part * x.width, x.width),
                                       .out = at.out().slice(run.row, run.features.count),
                                       .combine = added_if(part > 0),
                                       .b = x.slice(run.row, run.features.count)});
  }
}

void MergeRows::launch(Launcher& at) const {
  int column = 0;
  for (size_t input = 0; input < at.node().inputs.size(); ++input) {
    for (int i = 0; i < count; ++i) {
      Rows every = at.input(input).slice(i, at.out().count);
      every.stride *= count;
      const Rows out = at.out().slice_columns(column, every.width);
      kernels::elementwise(
          at.device(),
          {.a = every, .out = out, .scale = scale, .combine = added_if(sums && i > 0), .b = out});
      if (!sums || i == count - 1) column += every.width;
    }
  }
}

void Clamp::launch(Launcher& at) const {
  kernels::elementwise(at.device(),
                       {.a = at.input(0), .out = at.out(), .lowest = lowest, .highest = highest});
}

}  // namespace tare::op
