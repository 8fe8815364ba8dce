#include "llm/models/recurrent.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/error.h"
#include "core/files/untrusted_text.h"

namespace tare {
namespace {

void append_vector(WeightStore& weights, const WeightRequest& request, std::vector<float>& all) {
  std::ranges::copy(read_floats(weights.get(request)), std::back_inserter(all));
}

/// The first of DeltaCall::parameters, which both blocks have.
std::vector<float> read_parameters(WeightStore& weights, const std::string& name,
                                   const DeltaShape& shape) {
  const std::vector<float> kernels =
      read_floats(weights.get({name + ".conv1d.weight", {shape.channels(), 1, shape.taps}, 0.5F}));
  std::vector<float> all;
  for (int tap = 0; tap < shape.taps; ++tap) {
    for (size_t i = tap; i < kernels.size(); i += shape.taps) all.push_back(kernels[i]);
  }
  append_vector(weights, {name + ".A_log", {shape.value_heads}, -3}, all);
  for (float& rate : std::span(all).last(shape.value_heads)) rate = std::exp(rate);
  append_vector(weights, {name + ".dt_bias", {shape.value_heads}}, all);
  return all;
}

void require_equal_groups(const Config& config, std::string_view key, const DeltaShape& shape) {
  if (shape.value_heads % shape.key_heads != 0) {
    config.refuse(key, fmt::format("it must divide the {} heads", shape.value_heads));
  }
}

/// The channels and the gates, from a matrix that has for each key head its query, its key, and
/// then the values and the gates of its value heads.
std::vector<Value> fused_channels(Decoder& decoder, WeightStore& weights, Value x,
                                  const std::string& name, const DeltaShape& shape) {
  const int rows = shape.channels() + shape.value_width();
  const TensorSource matrix = weights.get({name + ".weight", {rows, decoder.sizes().hidden}});
  const int values = shape.value_width() / shape.key_heads;
  std::vector<int> order;
  for (int first = 0; const int size : {shape.key_size, shape.key_size, values, values}) {
    for (int i = 0; i < size * shape.key_heads; ++i) {
      order.push_back(i / size * (rows / shape.key_heads) + first + i % size);
    }
    first += size;
  }
  const auto product = [&](auto first, auto end, const char* label) {
    return decoder.graph().linear(x, select_rows(matrix, {first, end}, matrix.name + label));
  };
  const auto gates = order.begin() + shape.channels();
  return {product(order.begin(), gates, "[qkv]"), product(gates, order.end(), "[z]")};
}

}  // namespace

std::vector<bool> read_attending(const Config& config, int layers) {
  const bool is_regular = !config.has("layer_types") && config.has("full_attention_interval");
  const char* key = is_regular ? "full_attention_interval" : "layer_types";
  std::vector<bool> attends;
  // "attention" and "mamba" are the older spellings.
  for (const std::string& type : config.texts("layer_types")) {
    attends.push_back(type == "full_attention" || type == "attention");
    if (!attends.back() && type != "linear_attention" && type != "mamba") {
      config.refuse(key, quote(type) + " in it is neither full_attention nor linear_attention");
    }
  }
  for (int layer = 1; layer <= layers && is_regular; ++layer) {
    attends.push_back(layer % config.integer(key, {1, kMaxLayers}) == 0);
  }
  if (std::ssize(attends) != layers || std::ranges::count(attends, true) == 0) {
    config.refuse(key, fmt::format("the model has {} layers, and some must attend", layers));
  }
  return attends;
}

GatedDeltaBlock read_gated_delta(const Config& config) {
  const DeltaShape shape{
      .key_heads = config.integer("linear_num_key_heads", {1, 1024}),
      .value_heads = config.integer("linear_num_value_heads", {1, 1024}),
      .key_size = config.integer("linear_key_head_dim", {1, kMaxDeltaHeadSize}),
      .value_size = config.integer("linear_value_head_dim", {1, kMaxDeltaHeadSize}),
      .taps = config.integer("linear_conv_kernel_dim", {1, kMaxTaps}),
      .is_tiled = config.flag("linear_tiled_heads")};
  require_equal_groups(config, "linear_num_key_heads", shape);
  const std::string gate = config.find_text("output_gate_type").value_or("silu");
  if (gate != "silu" && gate != "swish") config.refuse("output_gate_type", "only silu works");
  return {{shape, read_activation(config, "hidden_act"),
           static_cast<float>(config.number("rms_norm_eps", {0, 1}))},
          config.find_text("model_type") == "qwen3_next"};
}

Value gated_delta(Decoder& decoder, WeightStore& weights, Value x, const std::string& name,
                  const GatedDeltaBlock& block) {
  const DeltaShape& shape = block.rule.shape;
  const std::string in = name + ".in_proj_";
  const int group = shape.value_heads / shape.key_heads;
  // GGUF takes the first of Qwen3-Next's two matrices apart.
  const std::vector<Value> wide =
      block.is_fused && !weights.contains(in + "qkv.weight")
          ? fused_channels(decoder, weights, x, in + "qkvz", shape)
          : std::vector{decoder.linear(x, in + "qkv", shape.channels()),
                        decoder.linear(x, in + "z", shape.value_width())};
  const std::vector<Value> narrow =
      block.is_fused
          ? decoder.linear_parts(x, in + "ba", {{"b", group}, {"a", group}}, false, shape.key_heads)
          : std::vector{decoder.linear(x, in + "b", shape.value_heads),
                        decoder.linear(x, in + "a", shape.value_heads)};
  std::vector<float> parameters = read_parameters(weights, name, shape);
  append_vector(weights, {name + ".norm.weight", {shape.value_size}, 1}, parameters);
  x = decoder.graph().delta(wide[0], narrow[0], narrow[1], wide[1], block.rule,
                            std::move(parameters));
  return decoder.linear(x, name + ".out_proj", decoder.sizes().hidden);
}

MambaBlock read_mamba(const Config& config, int hidden) {
  const int width = hidden * config.integer("mamba_expand", {1, 1024});
  const int heads = config.integer("mamba_n_heads", {1, 1024});
  const DeltaShape shape{.key_heads = config.integer("mamba_n_groups", {1, 1024}),
                         .value_heads = heads,
                         .key_size = config.integer("mamba_d_state", {1, kMaxDeltaHeadSize}),
                         .value_size = width / heads,
                         .taps = config.integer("mamba_d_conv", {1, kMaxTaps}),
                         .is_mamba = true};
  require_equal_groups(config, "mamba_n_groups", shape);
  if (width % heads != 0 || shape.value_size > kMaxDeltaHeadSize) {
    config.refuse("mamba_n_heads", fmt::format("it must divide {} into heads of at most {}", width,
                                               kMaxDeltaHeadSize));
  }
  if (!config.equals("mamba_d_head", R"("auto")") &&
      config.integer("mamba_d_head", {1, kMaxDeltaHeadSize}) != shape.value_size) {
    config.refuse("mamba_d_head", fmt::format("the other sizes imply {}", shape.value_size));
  }
  // transformers applies a limit in prefill but not in decoding, so a limit has no one meaning.
  if (const char* key = "time_step_limit";
      config.has(key) && !config.equals(key, R"([0, "Infinity"])") &&
      !config.equals(key, R"([0, {"__float__": "Infinity"}])")) {
    config.refuse(key, "only time steps from 0 to infinity work");
  }
  return {{shape, read_activation(config, "hidden_act")},
          config.flag("mamba_conv_bias"),
          config.flag("mamba_proj_bias")};
}

Value mamba(Decoder& decoder, WeightStore& weights, Value x, const std::string& name,
            const MambaBlock& block) {
  const DeltaShape& shape = block.rule.shape;
  const int width = shape.value_width();
  const std::vector<Value> in = decoder.linear_parts(
      x, name + ".in_proj", {{"z", width}, {"xBC", shape.channels()}, {"dt", shape.value_heads}},
      block.projection_bias);
  std::vector<float> parameters = read_parameters(weights, name, shape);
  append_vector(weights, {name + ".D", {shape.value_heads}, 1}, parameters);
  if (block.convolution_bias) {
    append_vector(weights, {name + ".conv1d.bias", {shape.channels()}}, parameters);
  }
  parameters.resize(shape.parameters());
  TokenGraph& graph = decoder.graph();
  x = graph.delta(in[1], in[2], in[2], in[0], block.rule, std::move(parameters));
  // The heads of each group are normalised together, with weights of their own.
  x = shape.key_heads == 1
          ? decoder.norm(x, name + ".norm", width)
          : graph.scale_columns(decoder.plain_norm(x, width / shape.key_heads),
                                read_floats(weights.get({name + ".norm.weight", {width}, 1})));
  return decoder.linear(x, name + ".out_proj", decoder.sizes().hidden, block.projection_bias);
}

}  // namespace tare
