#include "models/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <string>

namespace tare {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;
constexpr Range<double> kFactors = {1e-6, 1e9};
constexpr Range<double> kFactorsOrZero = {0, kFactors.highest};

float single(double value) { return static_cast<float>(value); }

/// For each pair, the positions that it takes to turn by one radian.
std::vector<float> slownesses(double theta, int head_size) {
  std::vector<float> result;
  for (int i = 0; i < head_size; i += 2) {
    result.push_back(single(std::pow(double{single(theta)}, single(i) / single(head_size))));
  }
  return result;
}

/// Position interpolation (Chen et al., 2023). A factor of 1 leaves plain rope.
Rope linear(double theta, int head_size, double factor) {
  Rope rope{slownesses(theta, head_size)};
  for (float& value : rope.frequencies) value = 1 / value / single(factor);
  return rope;
}

/// Llama 3.1: slow pairs are interpolated, fast ones are kept, and those between are blended.
Rope llama3(double theta, int head_size, const Config& parameters, int trained_context) {
  const float factor = single(parameters.number("factor", kFactors));
  const double low = parameters.number("low_freq_factor", kFactors);
  const double high = parameters.number("high_freq_factor", kFactors);
  if (high < low) parameters.refuse("high_freq_factor", "it must be at least low_freq_factor");
  Rope rope = linear(theta, head_size, 1);
  for (float& frequency : rope.frequencies) {
    const float wavelength = 1 / frequency * single(kTurn);
    if (wavelength < single(trained_context / high)) continue;
    if (wavelength > single(trained_context / low) || high == low) {
      frequency /= factor;
      continue;
    }
    const float kept =
        (1 / wavelength * single(trained_context) - single(low)) / single(high - low);
    frequency = (1 - kept) * frequency / factor + kept * frequency;
  }
  return rope;
}

/// transformers reads a zero here as "not set".
double nonzero_or(const Config& parameters, const char* key, double fallback) {
  const double value = parameters.find_number(key, kFactorsOrZero).value_or(0);
  return value != 0 ? value : fallback;
}

double yarn_amplitude(const Config& parameters, double factor) {
  if (const auto given = parameters.find_number("attention_factor", kFactorsOrZero)) return *given;
  const auto growth = [&](double weight) {
    return factor <= 1 ? 1 : 0.1 * weight * std::log(factor) + 1;
  };
  const double above = nonzero_or(parameters, "mscale", 0);
  const double below = nonzero_or(parameters, "mscale_all_dim", 0);
  return above != 0 && below != 0 ? growth(above) / growth(below) : growth(1);
}

/// YaRN (Peng et al., 2023): the blend is linear in the pair's index, and attention is sharpened.
Rope yarn(double theta, int head_size, const Config& parameters, int trained_context, int context) {
  const double factor =
      parameters.find_number("factor", kFactors).value_or(1.0 * context / trained_context);
  const auto pair_that_turns = [&](double times) {
    return head_size * std::log(trained_context / (times * kTurn)) / (2 * std::log(theta));
  };
  double first =
      pair_that_turns(std::max(nonzero_or(parameters, "beta_fast", 32), kFactors.lowest));
  double last = pair_that_turns(std::max(nonzero_or(parameters, "beta_slow", 1), kFactors.lowest));
  if (parameters.find_flag("truncate").value_or(true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, head_size - 1.0);
  const float ramp_length = first == last ? 0.001F : single(last - first);

  Rope rope{slownesses(theta, head_size), single(yarn_amplitude(parameters, factor)),
            static_cast<int>(std::min<double>(trained_context * factor, kContextLengths.highest))};
  for (int pair = 0; pair < head_size / 2; ++pair) {
    float& value = rope.frequencies[pair];
    const float kept = 1 - std::clamp((single(pair) - single(first)) / ramp_length, 0.0F, 1.0F);
    value = 1 / (single(factor) * value) * (1 - kept) + 1 / value * kept;
  }
  return rope;
}

}  // namespace

Rope read_rope(const Config& model, int head_size) {
  const Config scaling = model.child("rope_scaling");
  const Config parameters = scaling.empty() ? model.child("rope_parameters") : scaling;
  for (const char* key : {"full_attention", "sliding_attention"}) {
    if (parameters.has(key)) parameters.refuse(key, "this family has one rope for all layers");
  }
  const double theta = model.find_number("rope_theta", kRopeThetas).value_or(10'000);
  return read_rope(model, parameters, theta, head_size);
}

Rope read_rope(const Config& model, const Config& parameters, double theta, int head_size) {
  for (const Config& config : {model, parameters}) {
    if (config.find_number("partial_rotary_factor", kFactorsOrZero).value_or(1) != 1) {
      config.refuse("partial_rotary_factor", "this family rotates whole heads");
    }
  }
  theta = parameters.find_number("rope_theta", kRopeThetas).value_or(theta);
  const char* kind_key = parameters.has("rope_type") ? "rope_type" : "type";
  const std::string kind = parameters.find_text(kind_key).value_or("default");
  if (kind == "default") return linear(theta, head_size, 1);
  if (kind == "linear") return linear(theta, head_size, parameters.number("factor", kFactors));

  const char* trained_key = "original_max_position_embeddings";
  const int context = model.integer("max_position_embeddings", kContextLengths);
  const int trained = (model.has(trained_key) ? model : parameters)
                          .find_integer(trained_key, kContextLengths)
                          .value_or(context);
  if (kind == "llama3") return llama3(theta, head_size, parameters, trained);
  if (kind == "yarn") return yarn(theta, head_size, parameters, trained, context);
  parameters.refuse(kind_key, "the kinds of rope that work are default, linear, llama3 and yarn");
}

}  // namespace tare
