#include "tare/explain.h"

#include "compiler/describe.h"
#include "core/error.h"
#include "llm/offload/model_offload.h"
#include "llm/ops/token_batch.h"
#include "llm/runtime/sizing.h"
#include "llm/runtime/source.h"

namespace tare {

Explanation explain(const ModelSource& source, const ExplainOptions& options) {
  constexpr int kMost = 1 << 24;
  if (options.batch < 1 || options.batch > kMost) {
    fail("batch must be from 1 to {}, but is {}", kMost, options.batch);
  }
  for (const int tokens : {options.prompt_tokens, options.context}) {
    if (tokens < 0 || tokens > kMost) fail("tokens must be from 0 to {}, not {}", kMost, tokens);
  }
  const Model model = open_source(source, options.engine);
  const int prompt = options.prompt_tokens;
  const Extent size =
      prompt > 0 ? Extent{prompt, prompt, 1} : Extent{options.batch, 0, options.batch};
  check_options(options.engine, model.context_length);
  const dev::Opened opened = dev::open(options.engine.device);
  const KvStore kv(*opened.device, model.graph,
                   {options.engine.kv, options.engine.kv_exact_layers});
  TokenBatch batch(kv);
  batch.size = size;
  batch.context = options.context;
  Explanation found = describe_plans(model.graph, opened, batch, options.engine.device.weights);
  try {
    found.placement = place_model(*opened.device, model, options.engine).report;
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
