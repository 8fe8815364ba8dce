// The families of models, and the step from a configuration to a graph.
#pragma once

#include <string_view>

#include "io/config.h"
#include "io/quantised/scheme.h"
#include "llm/models/model.h"
#include "llm/models/weight_store.h"

namespace tare {

struct Family {
  std::string_view model_type;
  /// The `model_type` of a multimodal model that has this one as its `text_config`, if any does.
  std::string_view multimodal_type = {};
  /// What transformers takes for keys that config.json leaves out, as JSON.
  std::string_view defaults;
  /// Sets the model's graph, sizes and type. It reads all options before it asks for a weight.
  Model (*build)(const Config& config, WeightStore& weights);
  bool has_layer_settings = false;  ///< Whether `build` reads `per_layer_config`.
  bool is_encoder = false;          ///< Whether its graph always ends in hidden states.
};

/// A config.json that asks for no family or quantisation that Tare lacks.
class Architecture {
 public:
  explicit Architecture(const Config& config);

  /// Everything but what generation_config.json adds.
  [[nodiscard]] Model build(WeightStore& weights) const;
  /// The text model's configuration, with its defaults.
  [[nodiscard]] const Config& text() const { return text_; }
  [[nodiscard]] bool is_encoder() const { return family_.is_encoder; }
  [[nodiscard]] const std::optional<Quantisation>& quantisation() const { return quantisation_; }

 private:
  Config config_;
  const Family& family_;
  bool is_multimodal_;
  Config text_;
  std::optional<Quantisation> quantisation_;
};

}  // namespace tare
