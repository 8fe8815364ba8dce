// How a model's step is planned.
#pragma once

#include "tare/engine.h"
#include "tare/explanation.h"

namespace tare {

struct ExplainOptions {
  EngineOptions engine;
  int batch = 1;  ///< Requests that each get a token.
  /// If not zero, the step reads so many tokens of one prompt instead.
  int prompt_tokens = 0;
  int context = 1024;  ///< The tokens that each request has before the step.
};

/// It reads no matrix, so the model need not fit.
TARE_API Explanation explain(const ModelSource& model, const ExplainOptions& options = {});

}  // namespace tare
