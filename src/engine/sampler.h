// Turns a request's sampling options and its tokens so far into the next Draw.
#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "kernels/sampling.h"
#include "tare/request.h"

namespace tare {

/// Keeps its adjustments up to date token by token, so that no step costs a pass over the context.
class Sampler {
 public:
  /// The request has been through `admit`.
  explicit Sampler(const Request& request);

  void note_given(std::span<const Token> tokens);
  void note_generated(Token token);
  [[nodiscard]] bool is_stop(Token token) const;

  /// How to pick the token at `position`. It points into the sampler, until that is next changed.
  [[nodiscard]] Draw draw(int position) const;

 private:
  struct Entry {
    int index = 0;  ///< In adjustments_.
    float bias = 0;
    int generated = 0;
    bool given = false;
  };

  Entry& entry(Token token);
  /// Recomputes a token's adjustment from its entry.
  void refresh(Token token);

  Draw base_;
  float repetition_;
  float presence_;
  float frequency_;
  std::vector<Token> stop_tokens_;  ///< Sorted.
  int until_stop_allowed_;
  std::unordered_map<Token, Entry> entries_;
  std::vector<Adjustment> adjustments_;
};

}  // namespace tare
