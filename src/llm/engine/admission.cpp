#include "llm/engine/admission.h"

#include <algorithm>
#include <limits>
#include <random>
#include <string_view>

#include "core/error.h"
#include "core/files/untrusted_text.h"
#include "kernels/sampling/sampling.h"
#include "llm/models/vision.h"
#include "tare/notifier.h"

namespace tare {
namespace {

constexpr size_t kMaxSaltBytes = 4096;
// These bounds keep an adjusted logit, divided by the temperature, far inside the range of a float.
constexpr float kMaxShift = 1e9F;
constexpr float kMaxFactor = 1e6F;
constexpr float kMinTemperature = 1e-6F;

/// NaN is in no range.
template <class T>
void check_range(std::string_view name, T value, T low, T high) {
  if (value >= low && value <= high) return;
  if (high == std::numeric_limits<T>::max()) {
    fail("{} must be at least {}, but is {}", name, low, value);
  }
  fail("{} must be from {} to {}, but is {}", name, low, high, value);
}

void check_at_least(std::string_view name, int value, int low) {
  check_range(name, value, low, std::numeric_limits<int>::max());
}

void check_token(std::string_view where, Token token, const Terms& terms) {
  if (token < 0 || token >= terms.vocabulary) {
    fail("token id {} in {} is outside the model's vocabulary of {}", token, where,
         terms.vocabulary);
  }
}

void check_sampling(const Sampling& sampling, const Terms& terms) {
  check_range("temperature", sampling.temperature.value_or(0), 0.F, kMaxFactor);
  check_at_least("top_k", sampling.top_k.value_or(0), -1);
  check_range("top_p", sampling.top_p.value_or(1), 0.F, 1.F);
  check_range("min_p", sampling.min_p.value_or(0), 0.F, 1.F);
  check_range("repetition_penalty", sampling.repetition_penalty.value_or(1), 1 / kMaxFactor,
              kMaxFactor);
  check_range("presence_penalty", sampling.presence_penalty, -kMaxShift, kMaxShift);
  check_range("frequency_penalty", sampling.frequency_penalty, -kMaxShift, kMaxShift);
  for (const auto& [token, bias] : sampling.logit_bias) {
    check_token("logit_bias", token, terms);
    if (bias == -std::numeric_limits<float>::infinity()) continue;
    check_range("a logit_bias", bias, -kMaxShift, kMaxShift);
  }
}

void check_request(const Request& request, const Terms& terms) {
  if (request.prompt.empty() && !request.open_prompt) fail("the prompt is empty");
  check_prompt(request.prompt, 0, request.max_tokens != 0, terms);
  check_at_least("max_tokens", request.max_tokens.value_or(0), 0);
  check_at_least("min_tokens", request.min_tokens, 0);
  if (request.max_tokens && request.min_tokens > *request.max_tokens) {
    fail("min_tokens is {}, but max_tokens is only {}", request.min_tokens, *request.max_tokens);
  }
  check_at_least("token_limit", request.token_limit, 0);
  check_range("logprobs", request.logprobs.value_or(0), 0, kMaxAlternatives);
  check_range("prompt_logprobs", request.prompt_logprobs.value_or(0), 0, kMaxAlternatives);
  check_range("notify_seconds", request.notify_seconds, 0., 1e9);
  for (const Token token : request.stop_tokens) check_token("stop_tokens", token, terms);
}

/// `scored` of the prompt's last tokens need their logits.
void check_images(const Request& request, int64_t scored, const Terms& terms) {
  const Vision* vision = terms.vision.get();
  if (vision == nullptr) {
    if (!request.images.empty()) fail("the model takes no images");
    return;
  }
  const std::vector<Token>& prompt = request.prompt;
  auto at = prompt.begin();
  for (size_t index = 0; index < request.images.size(); ++index) {
    const int64_t count = vision->tokens_of(request.images[index]);
    at = std::find(at, prompt.end(), vision->token);
    if (count > prompt.end() - at || std::count(at, at + count, vision->token) != count) {
      fail("image {} needs {} of the image token, {}, in a row, and the prompt lacks them", index,
           count, vision->token);
    }
    at += count;
  }
  if (std::find(at, prompt.end(), vision->token) != prompt.end()) {
    fail("the prompt has an image token, {}, that belongs to no image", vision->token);
  }
  if (request.images.empty()) return;
  if (vision->unfit_adapters.contains(terms.adapter_named(request.lora))) {
    fail("the adapter {} changes the vision tower, and so takes no images", quote(request.lora));
  }
  if (vision->span == 0) return;
  if (terms.has_lossy_cache) fail("this model takes images only with an exact KV cache");
  if (prompt.end() - at < std::max<int64_t>(scored, 1)) {
    fail("in this model, text must follow the last image, and only that text has logits");
  }
}

void admit_text(Request& request) {
  if (request.max_tokens.value_or(0) != 0 || request.masked || request.open_prompt ||
      request.prompt_logprobs) {
    fail("the model was loaded to embed or rerank, and so generates and scores no tokens");
  }
  request.max_tokens = 0;
  const auto count = static_cast<int>(request.prompt.size());
  check_range("instruction_tokens", request.instruction_tokens, 0, count);
  check_range("pair_start", request.pair_start, 0, count);
}

void fill_defaults(Sampling& sampling, const GenerationDefaults& defaults) {
  if (!sampling.temperature && defaults.do_sample == true) {
    sampling.temperature = defaults.temperature.value_or(1);
  }
  if (!sampling.top_k) sampling.top_k = defaults.top_k;
  if (!sampling.top_p) sampling.top_p = defaults.top_p;
  if (!sampling.min_p) sampling.min_p = defaults.min_p;
  if (!sampling.repetition_penalty) sampling.repetition_penalty = defaults.repetition_penalty;
}

uint64_t random_seed() {
  std::random_device source;
  return std::uniform_int_distribution<uint64_t>()(source);
}

}  // namespace

int Terms::adapter_named(const std::string& name) const {
  if (name.empty()) return -1;
  const auto found = std::ranges::find(adapters, name);
  if (found != adapters.end()) return static_cast<int>(found - adapters.begin());
  fail("there is no adapter {}: the model was loaded with {}", quote(name),
       adapters.empty() ? "none" : fmt::format("{}", fmt::join(adapters, ", ")));
}

void admit(Request& request, const Terms& terms, int logit_rows) {
  if (terms.embedding_width > 0) admit_text(request);
  Sampling& sampling = request.sampling;
  check_request(request, terms);
  check_images(request, request.prompt_logprobs ? std::ssize(request.prompt) : logit_rows, terms);
  fill_defaults(sampling, terms.defaults);
  check_sampling(sampling, terms);
  // One from before a fork throws here, and not on the engine's thread.
  if (request.notifier) static_cast<void>(request.notifier->descriptor());
  request.cache_salt =
      cache_key(request.cache_salt, request.kv_floor, terms.adapter_named(request.lora));

  if (sampling.temperature.value_or(0) < kMinTemperature || sampling.top_p == 0) {
    sampling.temperature = 0;
  } else if (!sampling.seed) {
    sampling.seed = random_seed();
  }
  if (!request.max_tokens && terms.defaults.max_new_tokens) {
    request.max_tokens = std::max(*terms.defaults.max_new_tokens, request.min_tokens);
  }
  if (request.token_limit >= terms.vocabulary) request.token_limit = 0;
  if (!request.ignore_eos) {
    request.stop_tokens.insert(request.stop_tokens.end(), terms.end_tokens.begin(),
                               terms.end_tokens.end());
  }
}

std::string cache_key(std::string_view salt, KvProfile kv_floor, int adapter) {
  if (salt.size() > kMaxSaltBytes) {
    fail("cache_salt has {} bytes, but may have at most {}", salt.size(), kMaxSaltBytes);
  }
  return fmt::format("{} {} {}", name_of(std::max(kv_floor, KvProfile::kLossless)), adapter, salt);
}

void check_prompt(std::span<const Token> tokens, int length, bool answered, const Terms& terms) {
  const int64_t total = length + std::ssize(tokens);
  if (total > terms.context) {
    fail("the prompt has {} tokens, but the context holds only {}", total, terms.context);
  }
  if (answered && total == terms.context) {
    fail("the prompt fills the context of {} tokens, which leaves no room for an answer", total);
  }
  for (const Token token : tokens) check_token("the prompt", token, terms);
}

}  // namespace tare
