#include "models/generation_config.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <limits>
#include <set>

namespace tare {
namespace {

constexpr int kMaxInt = std::numeric_limits<int>::max();

std::optional<float> find_float(const Config& config, std::string_view key, Range<double> range) {
  const std::optional<double> number = config.find_number(key, range);
  if (!number) return std::nullopt;
  return static_cast<float>(*number);
}

GenerationDefaults read_generation(const Config& config) {
  // Files made for vLLM turn top-k off with -1.
  std::optional<int> top_k = config.find_integer("top_k", {-1, kMaxInt});
  if (top_k) top_k = std::max(*top_k, 0);
  return {
      .do_sample = config.find_flag("do_sample"),
      .temperature = find_float(config, "temperature", {0, 1e6}),
      .top_k = top_k,
      .top_p = find_float(config, "top_p", {0, 1}),
      .min_p = find_float(config, "min_p", {0, 1}),
      .repetition_penalty = find_float(config, "repetition_penalty", {1e-6, 1e6}),
      .max_new_tokens = config.find_integer("max_new_tokens", {1, kMaxInt}),
  };
}

/// Notes the settings that change what transformers generates, and that Tare does not follow.
void note_other_settings(const Config& generation, std::vector<std::string>& notes) {
  const auto note = [&](const char* key) {
    notes.push_back(fmt::format("the model's generation setting {} is not applied", key));
  };
  constexpr auto kNeutralValues = std::to_array<std::pair<const char*, double>>(
      {{"num_beams", 1}, {"typical_p", 1}, {"no_repeat_ngram_size", 0}, {"min_new_tokens", 0}});
  for (const auto& [key, neutral] : kNeutralValues) {
    if (generation.find_number(key, {0, kMaxInt}).value_or(neutral) != neutral) note(key);
  }
  for (const char* key : {"bad_words_ids", "suppress_tokens", "sequence_bias", "stop_strings"}) {
    if (generation.has(key)) note(key);
  }
}

}  // namespace

void add_end_tokens(const Config& config, Model& model) {
  std::set<int32_t> tokens(model.end_tokens.begin(), model.end_tokens.end());
  for (const int token : config.integers("eos_token_id")) {
    if (token >= 0 && token < model.vocabulary) tokens.insert(token);
  }
  model.end_tokens.assign(tokens.begin(), tokens.end());
}

void apply_generation_config(const Config& generation, Model& model) {
  model.generation = read_generation(generation);
  add_end_tokens(generation, model);
  note_other_settings(generation, model.notes);
}

}  // namespace tare
