#include "llm/models/gated_delta.h"

#include <cmath>
#include <utility>
#include <vector>

#include "core/error.h"

namespace tare {
namespace {

/// In the order of DeltaCall::parameters.
std::vector<float> read_parameters(WeightStore& weights, const std::string& name,
                                   const DeltaShape& shape) {
  const auto read = [&](const char* suffix, std::vector<int64_t> sides, float typical) {
    return read_floats(weights.get({name + suffix, std::move(sides), typical}));
  };
  const std::vector<float> kernels =
      read(".conv1d.weight", {shape.channels(), 1, shape.taps}, 0.5F);
  std::vector<float> all;
  for (int tap = 0; tap < shape.taps; ++tap) {
    for (size_t i = tap; i < kernels.size(); i += shape.taps) all.push_back(kernels[i]);
  }
  for (const float logarithm : read(".A_log", {shape.value_heads}, -3)) {
    all.push_back(std::exp(logarithm));
  }
  std::ranges::copy(read(".dt_bias", {shape.value_heads}, 0), std::back_inserter(all));
  std::ranges::copy(read(".norm.weight", {shape.value_size}, 1), std::back_inserter(all));
  return all;
}

}  // namespace

GatedDeltaBlock read_gated_delta(const Config& config) {
  const DeltaShape shape{
      .key_heads = config.integer("linear_num_key_heads", {1, 1024}),
      .value_heads = config.integer("linear_num_value_heads", {1, 1024}),
      .key_size = config.integer("linear_key_head_dim", {1, kMaxDeltaHeadSize}),
      .value_size = config.integer("linear_value_head_dim", {1, kMaxDeltaHeadSize}),
      .taps = config.integer("linear_conv_kernel_dim", {1, kMaxTaps}),
      .is_tiled = config.flag("linear_tiled_heads")};
  if (shape.value_heads % shape.key_heads != 0) {
    config.refuse("linear_num_key_heads",
                  fmt::format("it must divide the {} value heads", shape.value_heads));
  }
  const std::string gate = config.find_text("output_gate_type").value_or("silu");
  if (gate != "silu" && gate != "swish") config.refuse("output_gate_type", "only silu works");
  return {shape, read_activation(config, "hidden_act"),
          static_cast<float>(config.number("rms_norm_eps", {0, 1}))};
}

Value gated_delta(Decoder& decoder, WeightStore& weights, Value x, const std::string& name,
                  const GatedDeltaBlock& block) {
  const DeltaShape& shape = block.shape;
  const Value mixed = decoder.linear(x, name + ".in_proj_qkv", shape.channels());
  const Value gates = decoder.linear(x, name + ".in_proj_z", shape.value_width());
  const Value strengths = decoder.linear(x, name + ".in_proj_b", shape.value_heads);
  const Value decays = decoder.linear(x, name + ".in_proj_a", shape.value_heads);
  const Value result = decoder.graph().delta(mixed, strengths, decays, gates,
                                             {shape, block.activation, block.epsilon},
                                             read_parameters(weights, name, shape));
  return decoder.linear(result, name + ".out_proj", decoder.sizes().hidden);
}

}  // namespace tare
