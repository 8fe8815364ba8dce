// What picking a token from a row of logits means. Every device follows these definitions.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/numeric.h"

namespace tare {

constexpr int kMaxAlternatives = 20;

/// A change to one token's logit: penalties and bias.
struct Adjustment {
  int32_t token = 0;
  float repetition = 1;  ///< Divides a positive logit, and multiplies a negative one.
  float bias = 0;        ///< Added after that. Minus infinity bans the token.
};

/// How to pick from one row. The steps are those of transformers, in its order: adjustments and
/// mask, temperature, top-k, top-p, min-p. A tie at any threshold keeps all the tied tokens.
struct Draw {
  float temperature = 0;  ///< Zero picks the highest logit, and the lowest id among equals.
  int32_t top_k = 0;      ///< Zero keeps all.
  float top_p = 1;
  float min_p = 0;
  uint64_t seed = 0;
  int32_t position = 0;     ///< With the seed and a token, decides that token's noise.
  int32_t token_limit = 0;  ///< Ids from here on are never picked. Zero allows all.
  int32_t forced = -1;      ///< If not negative, this token is the pick: it is only scored.
  /// If not negative, the pick's log-probability is wanted, with those of this many of the likeliest
  /// tokens. They come from the logits as the model gave them.
  int32_t alternatives = -1;
  const Adjustment* adjustments = nullptr;  ///< At most one for each token.
  int32_t adjustment_count = 0;
  /// Null, or ceil(vocabulary / 32) words: token t is allowed if bit t % 32 of word t / 32 is set.
  const uint32_t* mask = nullptr;
};

struct Pick {
  static constexpr int32_t kNonFinite = -1;    ///< The row holds a NaN or an infinity.
  static constexpr int32_t kNoneAllowed = -2;  ///< The mask and the bias ban every token.

  int32_t token;  ///< An id, or one of the two above.
  float logprob;
  int32_t top_tokens[kMaxAlternatives];  ///< Likeliest first; -1 once the vocabulary runs out.
  float top_logprobs[kMaxAlternatives];
};

TARE_HOST_DEVICE float adjust(float logit, const Adjustment& by) {
  return (logit > 0 ? logit / by.repetition : logit * by.repetition) + by.bias;
}

TARE_HOST_DEVICE bool mask_allows(const uint32_t* mask, int token) {
  return mask == nullptr || (mask[token / 32] >> token % 32 & 1) != 0;
}

/// gumbel_noise lies within an interval this wide, so a token further behind than this cannot win.
constexpr float kNoiseSpan = 26;

/// The token with the highest logit / temperature + noise is a sample from the softmax.
TARE_HOST_DEVICE float gumbel_noise(const Draw& draw, int token) {
  const uint64_t counter = static_cast<uint64_t>(draw.position) << 32 | static_cast<uint32_t>(token);
  const auto bits = static_cast<uint32_t>(mix_bits(mix_bits(draw.seed) + counter) >> 32);
  // Small values decide the winner, and floats are dense there.
  const float uniform = fminf((static_cast<float>(bits) + 0.5F) * 0x1p-32F, 1 - 0x1p-24F);
  return -logf(-log1pf(-uniform));
}

}  // namespace tare
