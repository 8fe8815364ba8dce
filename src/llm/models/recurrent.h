// The recurrent blocks that take the place of a layer's attention: Gated DeltaNet and Mamba-2.
#pragma once

#include <string>
#include <vector>

#include "llm/models/decoder.h"

namespace tare {

/// For each layer, whether it has attention. Some layer must.
std::vector<bool> read_attending(const Config& config, int layers);

struct GatedDeltaBlock {
  op::Delta rule;
  /// Whether the family usually has two matrices, in_proj_qkvz and in_proj_ba, in place of four.
  bool is_fused = false;
};

/// From the keys that begin with `linear_`, and the model's activation and epsilon.
GatedDeltaBlock read_gated_delta(const Config& config);

/// With its projections. `name` is that of the module: "layers.0.linear_attn".
Value gated_delta(Decoder& decoder, WeightStore& weights, Value x, const std::string& name,
                  const GatedDeltaBlock& block);

struct MambaBlock {
  op::Delta rule;
  bool convolution_bias = false;
  bool projection_bias = false;
};

/// From the keys that begin with `mamba_`, and the model's activation.
MambaBlock read_mamba(const Config& config, int hidden);

/// With its two projections and its norm. `name` is that of the module: "layers.0.mamba".
Value mamba(Decoder& decoder, WeightStore& weights, Value x, const std::string& name,
            const MambaBlock& block);

}  // namespace tare
