// What is asked of an engine, and what comes back.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "tare/error.h"
#include "tare/kv_profile.h"

namespace tare {

class Notifier;

using Token = std::int32_t;

/// How tokens are picked. What is not set comes from the model's generation_config.json. The steps
/// are those of transformers, in its order: penalties and bias, temperature, top-k, top-p, min-p.
struct Sampling {
  std::optional<float> temperature;  ///< Zero is greedy, as is a model's default without do_sample.
  std::optional<int> top_k;          ///< Zero or -1 keeps all.
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<float> repetition_penalty;      ///< On the tokens of the prompt and of the answer.
  float presence_penalty = 0;                   ///< Taken off each token that is in the answer.
  float frequency_penalty = 0;                  ///< The same, for each time that it is.
  std::unordered_map<Token, float> logit_bias;  ///< Minus infinity bans a token.
  std::optional<std::uint64_t> seed;            ///< Random if not set.
};

/// Pixels of a size that the model takes: see EngineInfo. The engine normalises them.
struct Image {
  int width = 0;
  int height = 0;
  std::vector<std::uint8_t> pixels;  ///< [height][width][red, green, blue]

  bool operator==(const Image&) const = default;
};

struct Request {
  std::vector<Token> prompt;
  /// At most this many tokens are generated; fewer if the context fills up. Zero only reads the
  /// prompt, to score or to cache it.
  std::optional<int> max_tokens;
  int min_tokens = 0;  ///< No end or stop token is picked until there are this many.
  Sampling sampling;
  std::vector<Token> stop_tokens;  ///< Besides the model's end tokens.
  bool ignore_eos = false;         ///< The model's end tokens do not stop it; `stop_tokens` do.
  /// Ids from here on are never picked: give the tokenizer's size. Zero allows all.
  int token_limit = 0;

  /// If set, each generated token is scored, with this many alternatives (at most 20).
  std::optional<int> logprobs;
  /// The same for each token of the prompt but the first. Such a prompt is not read from the cache.
  std::optional<int> prompt_logprobs;

  /// Only requests with equal salts share cached prefixes.
  std::string cache_salt;
  /// The lossiest profile through which its prefix may have come: see tare/prefix.h. Requests that
  /// accept different losses share no prefixes.
  KvProfile kv_floor = KvProfile::kLossless;
  /// Each token waits for a Generation::supply_mask, while other requests run.
  bool masked = false;
  /// The prompt, which may be empty, grows by Generation::append and is read as it arrives.
  /// Generation::close_prompt starts the answer.
  bool open_prompt = false;
  /// If set, it is given the generation's id whenever that has news.
  std::shared_ptr<Notifier> notifier;
  /// The notifier hears of tokens once in each period of this length, which all requests count
  /// alike, so that one wake-up serves many. It hears at once of the first token and of the end.
  double notify_seconds = 0;
  /// Requests with the same number are one caller's, and together get one share of a busy engine.
  /// With zero, a request is in a group of its own, or in that of its Engine::submit_all.
  std::uint64_t group = 0;
  /// Lower is more urgent. Beside more urgent requests, it gets only as much of each step as
  /// lengthens that by about a third, and gives up its slot and pages to them.
  int priority = 0;
  std::string lora = {};  ///< One of EngineOptions::lora, or empty for the model itself.

  // For a model that embeds or reranks, which takes no option that concerns an answer.
  /// So many of the first tokens are an instruction, which some models leave out of their pooling.
  int instruction_tokens = 0;
  int pair_start = 0;  ///< In a pair of texts, where the second begins.

  /// For each in turn, the prompt has EngineInfo::image_token once for each of its tokens, in a
  /// row. It has that token nowhere else.
  std::vector<Image> images = {};
};

struct TokenScore {
  Token token = 0;
  float logprob = 0;  ///< From the model's own logits, before penalties and temperature.
};

struct Logprobs {
  TokenScore chosen;
  std::vector<TokenScore> alternatives;  ///< The likeliest tokens, in order.
};

enum class FinishReason : std::uint8_t {
  kNone,    ///< It is still running.
  kStop,    ///< The last token is an end token or a stop token.
  kLength,  ///< It reached max_tokens, or the end of the context.
  kCancelled,
  kFailed,
};

/// Totals of a request so far.
struct Usage {
  int prompt_tokens = 0;
  int cached_tokens = 0;  ///< Those of the prompt that came from the prefix cache.
  int generated_tokens = 0;
  int drafted_tokens = 0;          ///< Draft tokens that were checked.
  int accepted_tokens = 0;         ///< Those that were right, and so count as generated.
  double first_token_seconds = 0;  ///< From submitting it, or closing its prompt.
  double decode_seconds = 0;       ///< From the first token to the latest.
};

/// A whole answer, or the part of one that has not been read before.
struct Output {
  std::vector<Token> tokens;
  std::vector<Logprobs> logprobs;  ///< If asked for, one for each of `tokens`.
  std::vector<Logprobs> prompt_logprobs;
  FinishReason finish_reason = FinishReason::kNone;
  std::string error;  ///< One line, with kFailed.
  ErrorKind error_kind = ErrorKind::kInput;
  Usage usage;
  std::vector<float> embedding = {};  ///< From a model that embeds or reranks, at the end.
};

}  // namespace tare
