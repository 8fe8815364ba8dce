// Times reading prompts and generating tokens.
#pragma once

#include <cstdint>
#include <vector>

#include "tare/engine.h"

namespace tare {

struct DecodeBenchOptions {
  /// Its context, sequences and prefix cache are set by the benchmark.
  EngineOptions engine;
  int batch = 1;            ///< Requests that run at once.
  int prompt_tokens = 128;  ///< Of each request.
  int tokens = 64;          ///< Timed for each request, after its first.
  int repeats = 3;          ///< After a warm-up. The medians are reported.
};

/// A step in which every request has its last token and so many drafts.
struct CheckTiming {
  int drafts = 0;
  double seconds = 0;
};

struct DecodeBenchResult {
  EngineInfo engine;
  double prompt_tokens_per_second = 0;  ///< Over the whole batch, as is the next.
  double decode_tokens_per_second = 0;
  double read_bytes_per_second = 0;  ///< What the device's memory delivers, as measured.
  /// The share of that which decoding reaches, counting EngineInfo::step_bytes for each step.
  double fraction_of_limit = 0;
  double draft_step_seconds = 0;    ///< Under Draft::kSelf.
  std::vector<CheckTiming> checks;  ///< Under that and Draft::kNgram, from no drafts up.
};

/// Loads the model, and runs greedy requests with random prompts through the engine. They get one
/// token a step whatever the options say: how often drafts are right here would mean nothing.
TARE_API DecodeBenchResult bench_decode(const ModelSource& model,
                                        const DecodeBenchOptions& options);

}  // namespace tare
