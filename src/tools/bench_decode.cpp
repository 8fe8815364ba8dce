#include "tare/bench_decode.h"

#include <algorithm>
#include <array>
#include <limits>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "core/error.h"
#include "core/timing.h"
#include "llm/runtime/loaded_model.h"
#include "llm/runtime/source.h"

namespace tare {
namespace {

constexpr std::array kCheckedDrafts = {0, 1, 2, 3, 4, 7};

bool times_checks(Draft draft) { return draft == Draft::kNgram || draft == Draft::kSelf; }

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
  const int step = engine.step_tokens > 0 ? engine.step_tokens : dev::kLeastRows;
  const int64_t head_start = int64_t{options.batch - 1} * options.prompt_tokens / step + 1;
  const int tokens =
      std::max(options.tokens, times_checks(engine.draft) ? kCheckedDrafts.back() : 0);
  const int64_t context = head_start + options.prompt_tokens + tokens + 1;
  engine.max_context =
      static_cast<int>(std::min<int64_t>(context, std::numeric_limits<int>::max()));
  engine.max_sequences = options.batch;
  engine.prefix_cache = true;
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

double time_prompts(Loop& engine, std::vector<Request> requests) {
  return seconds_of([&] {
    for (Generation& generation : engine.submit_all(std::move(requests))) generation.wait();
  });
}

/// Times the last request, which starts after all others and ends no later than any. The prompts
/// come from the cache, which only shortens the wait before that.
double time_decoding(Loop& engine, std::vector<Request> requests, int tokens) {
  for (Request& request : requests) request.max_tokens = std::numeric_limits<int>::max();
  requests.back().max_tokens = tokens + 1;
  std::vector<Generation> generations = engine.submit_all(std::move(requests));
  const double seconds = generations.back().wait().usage.decode_seconds;
  for (Generation& generation : generations) generation.cancel();
  for (Generation& generation : generations) generation.wait();
  return seconds;
}

Rates measure(LoadedModel& model, const DecodeBenchOptions& options) {
  const EngineInfo& info = model.info();
  LoopOptions plain = model.loop_options();
  plain.draft = Draft::kNone;
  Loop engine(model, plain);
  if (plain.pool.pages / plain.pool.layout.tables() / options.batch < pages_for(info.context) ||
      !plain.pool.can_seat(options.batch)) {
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

/// Times a step of `count` tokens after each request's prompt, in the pages that `measure` filled.
double time_step(LoadedModel& model, const DecodeBenchOptions& options, int count, bool is_draft) {
  const size_t blocks = pages_for(options.prompt_tokens + count);
  const size_t own = blocks * model.loop_options().pool.layout.tables();
  std::vector<int32_t> pages(own * options.batch);
  std::iota(pages.begin(), pages.end(), 0);
  const std::vector<Token> tokens(count);
  const std::vector<SamplingParams> sampling(count);
  std::vector<Segment> segments;
  // With a lossy cache, a request has one exact copy for its first page, and one for all others.
  const size_t copied = model.loop_options().pool.sequence_slots > 0 ? blocks : 0;
  std::vector<int32_t> copies(copied * options.batch);
  for (size_t i = 0; i < copies.size(); ++i) {
    copies[i] = static_cast<int32_t>(i / blocks * 2 + (i % blocks > 0 ? 1 : 0));
  }
  segments.reserve(options.batch);
  for (size_t i = 0; i < pages.size() / own; ++i) {
    segments.push_back({tokens, options.prompt_tokens, std::span(pages).subspan(i * own, own),
                        false, sampling, std::span(copies).subspan(i * copied, copied)});
  }
  return seconds_of([&] { is_draft ? model.draft(segments) : model.step(segments); });
}

/// The kinds of step take turns.
void time_checks(LoadedModel& model, const DecodeBenchOptions& options, DecodeBenchResult& result) {
  constexpr int kWarmUps = 2;  // The second step of a size is the one that is recorded.
  for (const int drafts : kCheckedDrafts) {
    if (drafts * options.batch <= model.loop_options().step.budget.scores) {
      result.checks.push_back({drafts});
    }
  }
  const bool has_copy = options.engine.draft == Draft::kSelf;
  std::vector<std::vector<double>> times(result.checks.size() + (has_copy ? 1 : 0));
  for (int round = -kWarmUps; round < 3 * options.repeats; ++round) {
    for (size_t kind = 0; kind < times.size(); ++kind) {
      const bool is_draft = kind == result.checks.size();
      const int count = is_draft ? 1 : 1 + result.checks[kind].drafts;
      const double seconds = time_step(model, options, count, is_draft);
      if (round >= 0) times[kind].push_back(seconds);
    }
  }
  for (size_t i = 0; i < result.checks.size(); ++i) result.checks[i].seconds = median(times[i]);
  if (has_copy) result.draft_step_seconds = median(times.back());
}

}  // namespace

DecodeBenchResult bench_decode(const ModelSource& model, const DecodeBenchOptions& options) {
  DecodeBenchResult result;
  int64_t state_bytes = 0;
  {
    const EngineOptions engine = engine_options(options);
    LoadedModel loaded(open_source(model, engine), engine);
    const Rates rates = measure(loaded, options);
    if (times_checks(engine.draft)) time_checks(loaded, options, result);
    result.engine = loaded.info();
    state_bytes = options.batch * loaded.kv().states().step_bytes();
    result.prompt_tokens_per_second = median(rates.prompt);
    result.decode_tokens_per_second = median(rates.decode);
  }
  DeviceOptions device = options.engine.device;
  device.device = result.engine.device;
  result.read_bytes_per_second = dev::open(device).device->read_bandwidth();
  const double steps_per_second = result.decode_tokens_per_second / options.batch;
  result.fraction_of_limit = steps_per_second *
                             static_cast<double>(result.engine.step_bytes + state_bytes) /
                             result.read_bytes_per_second;
  return result;
}

}  // namespace tare
