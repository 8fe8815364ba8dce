#include "llm/models/rope.h"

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

int stretched(int context, double factor) {
  return static_cast<int>(std::min<double>(context * factor, kContextLengths.highest));
}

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
  const double above = nonzero_or(parameters, "mscale", 0);
  const double below = nonzero_or(parameters, "mscale_all_dim", 0);
  return above != 0 && below != 0 ? yarn_growth(factor, above) / yarn_growth(factor, below)
                                  : yarn_growth(factor, 1);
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

  Rope rope{slownesses(theta, head_size),
            {single(yarn_amplitude(parameters, factor))},
            stretched(trained_context, factor)};
  for (int pair = 0; pair < head_size / 2; ++pair) {
    float& value = rope.frequencies[pair];
    const float kept = 1 - std::clamp((single(pair) - single(first)) / ramp_length, 0.0F, 1.0F);
    value = 1 / (single(factor) * value) * (1 - kept) + 1 / value * kept;
  }
  return rope;
}

/// LongRoPE (Ding et al., 2024): each pair has a factor for short sequences, and one for long ones.
Rope longrope(double theta, int size, const Config& parameters, int trained_context, int context) {
  Rope rope{.scaling = {.short_context = trained_context}};
  const std::vector<float> slowness = slownesses(theta, size);
  for (const char* key : {"short_factor", "long_factor"}) {
    const std::vector<double> factors = parameters.numbers(key, kFactors);
    if (factors.size() != slowness.size()) {
      parameters.refuse(key, "it must have " + std::to_string(slowness.size()) + " numbers");
    }
    for (size_t i = 0; i < factors.size(); ++i) {
      rope.frequencies.push_back(1 / (single(factors[i]) * slowness[i]));
    }
  }
  const double factor =
      parameters.find_number("factor", kFactors).value_or(1.0 * context / trained_context);
  const double usual =
      factor <= 1 ? 1 : std::sqrt(1 + std::log(factor) / std::log(std::max(trained_context, 2)));
  rope.scaling.amplitude =
      single(parameters.find_number("attention_factor", kFactorsOrZero).value_or(usual));
  return rope;
}

/// Dynamic NTK: past the trained context, theta grows with the sequence.
Rope dynamic(double theta, int head_size, const Config& parameters, int context) {
  const double factor = parameters.number("factor", {1, kFactors.highest});
  return {linear(theta, head_size, 1).frequencies,
          {.short_context = context, .dynamic_factor = single(factor)},
          stretched(context, factor)};
}

/// Gemma 4: the pairs are those of a whole head, and all but the fastest stand still.
Rope proportional(double theta, int head_size, double share, const Config& parameters) {
  Rope rope = linear(theta, head_size, parameters.find_number("factor", kFactors).value_or(1));
  std::fill(rope.frequencies.begin() + static_cast<int>(share * head_size / 2),
            rope.frequencies.end(), 0);
  return rope;
}

/// GGUF stores the outcome of `llama3` and `proportional`: a divisor for each pair's frequency.
Rope divided(Rope rope, const Config& parameters) {
  if (!parameters.has("divisors")) return rope;
  const std::vector<double> divisors = parameters.numbers("divisors", {kFactors.lowest, 1e38});
  if (divisors.size() != rope.frequencies.size()) {
    parameters.refuse("divisors",
                      "there are " + std::to_string(rope.frequencies.size()) + " pairs");
  }
  for (size_t i = 0; i < divisors.size(); ++i) {
    float& frequency = rope.frequencies[i];
    frequency = divisors[i] > kFactors.highest ? 0 : frequency / single(divisors[i]);
  }
  return rope;
}

}  // namespace

double yarn_growth(double factor, double weight) {
  return factor <= 1 ? 1 : 0.1 * weight * std::log(factor) + 1;
}

Config rope_parameters(const Config& model) {
  const Config scaling = model.child("rope_scaling");
  return scaling.empty() ? model.child("rope_parameters") : scaling;
}

Rope read_rope(const Config& model, int head_size, RopeOptions options) {
  const Config parameters = rope_parameters(model);
  for (const char* key : {"full_attention", "sliding_attention"}) {
    if (parameters.has(key)) parameters.refuse(key, "this family has one rope for all layers");
  }
  const double theta = model.find_number("rope_theta", kRopeThetas).value_or(10'000);
  return read_rope(model, parameters, theta, head_size, options);
}

Rope read_rope(const Config& model, const Config& parameters, double theta, int head_size,
               RopeOptions options) {
  theta = parameters.find_number("rope_theta", kRopeThetas).value_or(theta);
  const char* kind_key = parameters.has("rope_type") ? "rope_type" : "type";
  const std::string kind = parameters.find_text(kind_key).value_or("default");
  const char* share_key = "partial_rotary_factor";
  const Config& sharer = parameters.has(share_key) ? parameters : model;
  const double share = sharer.find_number(share_key, {0, 1}).value_or(1);
  if (kind == "proportional") return proportional(theta, head_size, share, parameters);

  const auto size = static_cast<int>(head_size * share);
  if (share != 1 && !options.may_be_partial)
    sharer.refuse(share_key, "this family rotates whole heads");
  if (size < 2 || size % 2 != 0) {
    sharer.refuse(share_key, "it must leave an even number of each head's elements, and some");
  }
  if (kind == "default" || kind == "linear") {
    const double factor = kind == "linear" ? parameters.number("factor", kFactors) : 1;
    return divided(linear(theta, size, factor), parameters);
  }

  const char* trained_key = "original_max_position_embeddings";
  const int context = model.integer("max_position_embeddings", kContextLengths);
  const int trained = (model.has(trained_key) ? model : parameters)
                          .find_integer(trained_key, kContextLengths)
                          .value_or(context);
  if (kind == "dynamic") return dynamic(theta, size, parameters, context);
  if (kind == "llama3") return llama3(theta, size, parameters, trained);
  if (kind == "longrope" || (options.yarn_is_longrope && (kind == "su" || kind == "yarn"))) {
    return longrope(theta, size, parameters, trained, context);
  }
  if (kind == "yarn") return divided(yarn(theta, size, parameters, trained, context), parameters);
  parameters.refuse(kind_key,
                    "the kinds of rope that work are default, linear, dynamic, llama3, yarn, "
                    "longrope and proportional");
}

Config ropes_by_layer_type(const Config& model) {
  const Config ropes = model.child("rope_parameters");
  for (const std::string& key : ropes.keys()) {
    if (key != "sliding_attention" && key != "full_attention") {
      ropes.refuse(key, "it belongs under full_attention or sliding_attention");
    }
  }
  return ropes;
}

}  // namespace tare
