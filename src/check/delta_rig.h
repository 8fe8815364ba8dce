// The gated delta rule and Mamba-2, on a device and by the textbook.
#pragma once

#include <vector>

#include "check/rig.h"
#include "kernels/delta/delta.h"

namespace tare {

/// A layer and one sequence's inputs to it: in each row, mixed, strengths, decays and gates.
struct DeltaLayer {
  DeltaLayer(DeltaShape sizes, int tokens);

  [[nodiscard]] std::vector<double> expected() const;

  DeltaShape shape;
  int width;
  std::vector<float> inputs;
  std::vector<float> parameters;

 private:
  [[nodiscard]] std::vector<double> convolved(int token, int first, int size, bool is_unit) const;
};

class DeltaRig : public Rig {
 public:
  using Rig::Rig;

  /// Three slots that hold NaNs, as a failed request may leave them.
  float* dirty_slots(const DeltaLayer& layer);

  /// Runs the spans in one call, as prompts, and returns their rows. Tokens from `wrong` on are
  /// NaNs.
  std::vector<float> run(const DeltaLayer& layer, float* states, std::vector<SequenceSpan> spans,
                         int wrong = 1000);
};

}  // namespace tare
