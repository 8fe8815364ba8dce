#include "check/delta_rig.h"

#include <cmath>
#include <utility>

namespace tare {
namespace {

constexpr float kDeltaEpsilon = 1e-3F;
constexpr int kDeltaSlots = 3;

}  // namespace

DeltaLayer::DeltaLayer(DeltaShape sizes, int tokens)
    : shape(sizes),
      width(shape.channels() + 2 * shape.value_heads + shape.value_width()),
      inputs(random_values("inputs", tokens, width)),
      parameters(random_values("parameters", 1, shape.parameters())) {
  for (int head = 0; head < shape.value_heads; ++head) {
    parameters[shape.taps * shape.channels() + head] = 0.05F * static_cast<float>(1 + 9 * head);
  }
}

std::vector<double> DeltaLayer::convolved(int token, int first, int size, bool is_unit) const {
  std::vector<double> out(size);
  double squares = 1e-6;
  for (int i = 0; i < size; ++i) {
    if (shape.is_mamba) out[i] = parameters[shape.parameters() - shape.channels() + first + i];
    for (int tap = 0; tap < shape.taps; ++tap) {
      const int at = token - shape.taps + 1 + tap;
      if (at < 0) continue;
      out[i] += inputs[at * width + first + i] * parameters[tap * shape.channels() + first + i];
    }
    out[i] = activated(Activation::kSilu, out[i]);
    squares += out[i] * out[i];
  }
  for (double& value : out) value /= is_unit ? std::sqrt(squares) : 1;
  return out;
}

std::vector<double> DeltaLayer::expected() const {
  const auto [key_heads, heads, keys, values, taps, is_tiled, is_mamba] = shape;
  const int tokens = static_cast<int>(inputs.size()) / width;
  const auto rates = std::span(parameters).subspan(size_t{1} * taps * shape.channels());
  std::vector<std::vector<double>> columns(shape.value_width(), std::vector<double>(keys));
  std::vector<double> out;
  for (int i = 0; i < tokens * heads; ++i) {
    const int token = i / heads;
    const int head = i % heads;
    const int key_first = (is_tiled ? head % key_heads : head / (heads / key_heads)) * keys;
    const int keys_first = is_mamba ? shape.value_width() : shape.key_width();
    const int queries_first = is_mamba ? keys_first + shape.key_width() : 0;
    const int values_first = is_mamba ? 0 : 2 * shape.key_width();
    const auto query = convolved(token, queries_first + key_first, keys, !is_mamba);
    const auto key = convolved(token, keys_first + key_first, keys, !is_mamba);
    auto value = convolved(token, values_first + head * values, values, false);
    const float* rest = &inputs[token * width + shape.channels()];
    const double step = std::log1p(std::exp(double{rest[heads + head]} + rates[heads + head]));
    const double strength = is_mamba ? step : 1 / (1 + std::exp(-rest[head]));
    const double decay = std::exp(-rates[head] * step);
    const double query_scale = is_mamba ? 1 : 1 / std::sqrt(keys);
    double squares = 0;
    for (int j = 0; j < values; ++j) {
      std::vector<double>& column = columns[head * values + j];
      double missing = std::exchange(value[j], is_mamba ? rates[2 * heads + head] * value[j] : 0);
      for (double& element : column) element *= decay;
      for (int k = 0; k < keys && !is_mamba; ++k) missing -= key[k] * column[k];
      for (int k = 0; k < keys; ++k) {
        value[j] += query[k] * query_scale * (column[k] += key[k] * strength * missing);
      }
      squares += value[j] * value[j];
    }
    for (int j = 0; j < values; ++j) {
      if (!is_mamba) value[j] *= rates[2 * heads + j] / std::sqrt(squares / values + kDeltaEpsilon);
      out.push_back(value[j] * activated(Activation::kSilu, rest[2 * heads + head * values + j]));
    }
  }
  return out;
}

float* DeltaRig::dirty_slots(const DeltaLayer& layer) {
  return on_device(std::vector<float>(kDeltaSlots * layer.shape.state_bytes() / 4, NAN));
}

std::vector<float> DeltaRig::run(const DeltaLayer& layer, float* states,
                                 std::vector<SequenceSpan> spans, int wrong) {
  std::vector<float> inputs;
  int rows = 0;
  for (SequenceSpan& span : spans) {
    span.first_row = rows;
    rows += span.end - span.position;
    for (int i = span.position * layer.width; i < span.end * layer.width; ++i) {
      inputs.push_back(i / layer.width < wrong ? layer.inputs[i] : NAN);
    }
  }
  const DeltaShape& shape = layer.shape;
  const int heads = shape.value_heads;
  const DeviceRows in(device(), DType::kF32, inputs, layer.width);
  const DeviceRows out(device(), DType::kF32, rows, shape.value_width());
  const auto after_mixed = [&](int first, int count) {
    return (*in).slice_columns(shape.channels() + first, count);
  };
  kernels::delta(device(),
                 {shape, (*in).slice_columns(0, shape.channels()), after_mixed(0, heads),
                  after_mixed(heads, heads), after_mixed(2 * heads, shape.value_width()), *out,
                  on_device(layer.parameters), Activation::kSilu, kDeltaEpsilon, states,
                  shape.state_bytes() / 4, on_device(spans), static_cast<int>(spans.size()), rows});
  return out.download();
}

}  // namespace tare
