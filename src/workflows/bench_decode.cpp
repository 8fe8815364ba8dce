#include "tare/bench_decode.h"

#include <algorithm>
#include <limits>
#include <random>
#include <utility>
#include <vector>

#include "core/error.h"
#include "core/timing.h"
#include "engine/sizing.h"
#include "kernels/backend.h"

namespace tare {
namespace {

struct Rates {
  std::vector<double> prompt;
  std::vector<double> decode;
};

/// The engine's options for the benchmark. The first requests of a batch decode while the prompts
/// of later ones are read, and their contexts have room for that.
EngineOptions engine_options(const DecodeBenchOptions& options) {
  for (const auto& [name, value] : {std::pair{"batch", options.batch},
                                    {"prompt_tokens", options.prompt_tokens},
                                    {"tokens", options.tokens},
                                    {"repeats", options.repeats}}) {
    if (value < 1) fail("{} must be at least 1, but is {}", name, value);
  }
  EngineOptions engine = options.engine;
  const int step = engine.step_tokens > 0 ? engine.step_tokens : kLeastRows;
  const int64_t head_start = int64_t{options.batch - 1} * options.prompt_tokens / step + 1;
  const int64_t context = head_start + options.prompt_tokens + options.tokens + 1;
  engine.max_context =
      static_cast<int>(std::min<int64_t>(context, std::numeric_limits<int>::max()));
  engine.max_sequences = options.batch;
  engine.prefix_cache = true;
  engine.draft = Draft::kNone;
  return engine;
}

/// Each has a salt that no other has, so that nothing is cached for it.
std::vector<Request> fresh_requests(const DecodeBenchOptions& options, int vocabulary, int round) {
  std::mt19937 random(round);
  std::uniform_int_distribution<Token> any_token(0, vocabulary - 1);
  std::vector<Request> requests(options.batch);
  for (int i = 0; Request & request : requests) {
    request = {.prompt = std::vector<Token>(options.prompt_tokens),
               .max_tokens = 1,
               .sampling = {.temperature = 0, .repetition_penalty = 1},
               .ignore_eos = true,
               .cache_salt = fmt::format("{} {}", round, i++)};
    std::ranges::generate(request.prompt, [&] { return any_token(random); });
  }
  return requests;
}

double time_prompts(Engine& engine, std::vector<Request> requests) {
  return seconds_of([&] {
    for (Generation& generation : engine.submit_all(std::move(requests))) generation.wait();
  });
}

/// Times the last request, which starts after all others and ends no later than any. The prompts
/// come from the cache, which only shortens the wait before that.
double time_decoding(Engine& engine, std::vector<Request> requests, int tokens) {
  for (Request& request : requests) request.max_tokens = engine.info().context;
  requests.back().max_tokens = tokens + 1;
  std::vector<Generation> generations = engine.submit_all(std::move(requests));
  const double seconds = generations.back().wait().usage.decode_seconds;
  for (Generation& generation : generations) generation.cancel();
  for (Generation& generation : generations) generation.wait();
  return seconds;
}

Rates measure(Engine& engine, const DecodeBenchOptions& options) {
  const EngineInfo& info = engine.info();
  if (engine.stats().total_pages / options.batch < pages_for(info.context)) {
    fail("the KV pool has no room for {} requests of {} tokens at once", options.batch,
         info.context);
  }
  Rates rates;
  const double batch = options.batch;
  for (int round = 0; round <= options.repeats; ++round) {
    const bool is_warm_up = round == 0;
    const auto requests = fresh_requests(options, info.vocabulary, round);
    const int tokens = is_warm_up ? std::min(options.tokens, 4) : options.tokens;
    const double prompt_seconds = time_prompts(engine, requests);
    const double decode_seconds = time_decoding(engine, requests, tokens);
    if (is_warm_up) continue;
    rates.prompt.push_back(batch * options.prompt_tokens / prompt_seconds);
    rates.decode.push_back(batch * tokens / decode_seconds);
  }
  return rates;
}

}  // namespace

DecodeBenchResult bench_decode(const ModelSource& model, const DecodeBenchOptions& options) {
  DecodeBenchResult result;
  {
    Engine engine(model, engine_options(options));
    const Rates rates = measure(engine, options);
    result.engine = engine.info();
    result.prompt_tokens_per_second = median(rates.prompt);
    result.decode_tokens_per_second = median(rates.decode);
  }
  DeviceOptions device = options.engine.device;
  device.device = result.engine.device;
  result.read_bytes_per_second = open_backend(device).backend->read_bandwidth();
  const double steps_per_second = result.decode_tokens_per_second / options.batch;
  result.fraction_of_limit = steps_per_second * static_cast<double>(result.engine.step_bytes) /
                             result.read_bytes_per_second;
  return result;
}

}  // namespace tare
