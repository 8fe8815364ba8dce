// From what a user names to a model.
#pragma once

#include "llm/models/model.h"
#include "tare/engine.h"

namespace tare {

inline Model open_source(const ModelSource& source, const EngineOptions& options) {
  const auto* random = std::get_if<RandomModel>(&source);
  if (random == nullptr) {
    return open_model(std::get<std::filesystem::path>(source),
                      {options.base, options.dtype == WeightType::kBF16, options.task, options.lora,
                       /*merges=*/false, /*takes_images=*/!options.ranks});
  }
  if (!options.lora.empty() || options.task > ModelTask::kGenerate) {
    throw Error("made-up weights only generate, and take no adapter");
  }
  return random_model(random->shape);
}

}  // namespace tare
