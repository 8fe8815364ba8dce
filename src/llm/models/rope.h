// The frequencies of rotary position embedding, computed in float32 as transformers does.
#pragma once

#include <vector>

#include "io/config.h"
#include "kernels/rows/rows.h"

namespace tare {

constexpr Range<int> kContextLengths = {1, 1 << 24};  // Positions that a float holds exactly.
constexpr Range<double> kRopeThetas = {1.001, 1e18};

struct Rope {
  std::vector<float> frequencies;  ///< One for each pair of a head's elements that turns.
  RopeScaling scaling = {};
  /// The context to which it stretches a model, which its configuration may not state. Else 0.
  int stretched_context = 0;
};

struct RopeOptions {
  bool may_be_partial =
      false;  ///< Whether the family turns only `partial_rotary_factor` of a head.
  bool yarn_is_longrope = false;  ///< As the first Phi-3 checkpoints named it.
};

/// For a model with one kind of rope: `rope_scaling`, or else `rope_parameters`.
Config rope_parameters(const Config& model);
/// From those, and `rope_theta`.
Rope read_rope(const Config& model, int head_size, RopeOptions options = {});

/// From one object of rope parameters in `model`. `theta` applies unless they have their own.
Rope read_rope(const Config& model, const Config& parameters, double theta, int head_size,
               RopeOptions options = {});

/// How much YaRN lengthens queries and keys, under one of its `mscale` weights.
double yarn_growth(double factor, double weight);

/// `rope_parameters`, in a family that has a rope for each type of layer.
Config ropes_by_layer_type(const Config& model);

}  // namespace tare
