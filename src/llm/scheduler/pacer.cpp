#include "llm/scheduler/pacer.h"

#include <algorithm>
#include <cmath>

namespace tare {
namespace {

/// The time that background tokens may add to a step, as a share of it.
constexpr double kSlack = 0.35;
constexpr int kMostSharedSteps = 7;
constexpr double kLeastShare = 1.0 / 64;

int rows_in(std::span<const Chunk> chunks) {
  int rows = 0;
  for (const Chunk& chunk : chunks) rows += static_cast<int>(chunk.tokens.size());
  return rows;
}

}  // namespace

int Pacer::allowance() const {
  if (alone_rows_ == 0 || steps_since_alone_ >= kMostSharedSteps) return 0;
  return static_cast<int>(std::max(share_, credit_));
}

void Pacer::begin(std::span<const Chunk> urgent, std::span<const Chunk> background) {
  const auto decodes = [](const Chunk& chunk) { return chunk.sequence->is_decoding(); };
  urgent_rows_ = std::ranges::all_of(urgent, decodes) ? rows_in(urgent) : 0;
  background_rows_ = rows_in(background);
}

void Pacer::observe(double seconds) {
  if (urgent_rows_ == 0) return;
  credit_ = background_rows_ > 0 ? share_ : std::min(credit_ + share_, 1.0);
  if (background_rows_ == 0) {
    // A delay is likelier than luck, so a slower step counts only in part.
    alone_seconds_ =
        urgent_rows_ == alone_rows_ ? std::min(seconds, 1.1 * alone_seconds_) : seconds;
    alone_rows_ = urgent_rows_;
    steps_since_alone_ = 0;
    return;
  }
  ++steps_since_alone_;
  if (urgent_rows_ != alone_rows_) return;
  // Rows cost more as they grow in number, so the share moves only halfway to its estimate.
  const double added = std::max(seconds / alone_seconds_ - 1, kSlack / 4);
  share_ = std::max(std::sqrt(share_ * background_rows_ * kSlack / added), kLeastShare);
}

}  // namespace tare
