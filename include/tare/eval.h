// How well a model predicts a text, and how far its predictions are from another's.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>

#include "tare/engine.h"

namespace tare {

/// How a model's predictions differ from those of a reference.
struct Divergence {
  double kl = 0;              ///< The mean of KL(reference || model), in nats.
  double kl_error = 0;        ///< Its standard error, were the tokens independent.
  double top1_agreement = 0;  ///< The share of tokens for which both like the same one best.
  double reference_perplexity = 0;
};

struct Quality {
  std::int64_t tokens = 0;  ///< Those that were scored.
  int context = 0;          ///< The length of the windows, if `evaluate` cut any.
  double perplexity = 0;
  std::optional<Divergence> divergence;  ///< If there was a reference.
};

/// Sums over rows of logits, wherever they come from.
class TARE_API QualityMeter {
 public:
  /// Scores `next`, the token that follows `logits` in the text. Give the `reference` model's row
  /// with every call, or with none. Throws, changing nothing, if a logit is not finite.
  void add(Token next, std::span<const float> logits, std::span<const float> reference = {});
  /// Throws if nothing was added.
  [[nodiscard]] Quality result() const;

 private:
  std::int64_t tokens_ = 0;
  std::int64_t agreements_ = 0;
  bool compares_ = false;
  double surprise_ = 0;
  double reference_surprise_ = 0;
  double kl_ = 0;
  double squared_kl_ = 0;
};

/// The text is cut into windows that do not overlap, and each is read from an empty context.
struct EvalOptions {
  /// The tokens in a window. Zero takes 512, or as many as the engines' contexts hold.
  int context = 0;
  /// How many tokens at the start of each window are only read, and not scored. At least 1.
  int unscored = 1;
  /// Begins each window, and counts among its tokens. For models that expect a BOS token.
  std::optional<Token> start_token;
  /// Called on the calling thread with the tokens scored so far, and their total. It may throw to
  /// stop the work.
  std::function<void(std::int64_t done, std::int64_t total)> on_progress;
};

/// The perplexity of a text. At most 64 MiB of logits are held for each engine, so a window may be
/// read in pieces, which is quick only with EngineOptions::prefix_cache.
TARE_API Quality evaluate(Engine& model, std::span<const Token> text,
                          const EvalOptions& options = {});
/// The same, and the divergence from a model with the same vocabulary.
TARE_API Quality evaluate(Engine& model, Engine& reference, std::span<const Token> text,
                          const EvalOptions& options = {});

}  // namespace tare
