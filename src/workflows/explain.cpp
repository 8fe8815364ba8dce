#include "tare/explain.h"

#include "core/error.h"
#include "engine/placing.h"
#include "engine/sizing.h"
#include "engine/source.h"
#include "graph/describe.h"

namespace tare {

Explanation explain(const ModelSource& source, const ExplainOptions& options) {
  constexpr int kMost = 1 << 24;
  if (options.batch < 1 || options.batch > kMost) {
    fail("batch must be from 1 to {}, but is {}", kMost, options.batch);
  }
  for (const int tokens : {options.prompt_tokens, options.context}) {
    if (tokens < 0 || tokens > kMost) fail("tokens must be from 0 to {}, not {}", kMost, tokens);
  }
  const Model model = open_source(source, options.engine.base, options.engine.dtype);
  const int prompt = options.prompt_tokens;
  const Batch::Size size =
      prompt > 0 ? Batch::Size{.tokens = prompt, .prompt_tokens = prompt, .outputs = 1}
                 : Batch::Size{.tokens = options.batch, .outputs = options.batch};
  check_options(options.engine, model.context_length);
  const OpenedBackend opened = open_backend(options.engine.device);
  Explanation found = describe_plans(model.graph, opened,
                                     {size,
                                      options.context,
                                      options.engine.device.weights,
                                      {options.engine.kv, options.engine.kv_exact_layers}});
  try {
    found.placement = place_model(*opened.backend, model, options.engine).report;
  } catch (const Error& refusal) {
    found.notes.emplace_back(refusal.what());
  }
  found.notes.insert(found.notes.end(), model.notes.begin(), model.notes.end());
  for (PlanReport* plan : {&found.fused, &found.unfused}) {
    plan->launches.push_back(
        {.work = "sample", .activation_bytes = int64_t{4} * size.outputs * model.vocabulary});
  }
  return found;
}

}  // namespace tare
