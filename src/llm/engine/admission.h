// Checks a request, and fills in what it leaves to the model.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "llm/models/model.h"
#include "tare/request.h"

namespace tare {

/// What a request must fit.
struct Terms {
  int vocabulary = 0;
  int context = 0;
  std::vector<Token> end_tokens;
  GenerationDefaults defaults;
  std::vector<std::string> adapters = {};
  int embedding_width = 0;                    ///< Zero if the model generates.
  std::shared_ptr<const Vision> vision = {};  ///< Null if it takes no images.
  bool has_lossy_cache = false;

  /// Negative for the empty name. Throws if there is no such adapter.
  [[nodiscard]] int adapter_named(const std::string& name) const;
};

/// Throws if the request is invalid. Otherwise it gets the model's defaults, a seed, and every
/// token that ends it among its stop tokens.
/// `logit_rows` are those of Engine::logits.
void admit(Request& request, const Terms& terms, int logit_rows = 0);

/// What `admit` makes of a request's salt, so that a lossy prefix serves only those who accept it,
/// and an adapter's pages only that adapter.
std::string cache_key(std::string_view salt, KvProfile kv_floor, int adapter = -1);

/// Throws unless a prompt of `length` tokens can go on with `tokens`, and be answered if
/// `answered`.
void check_prompt(std::span<const Token> tokens, int length, bool answered, const Terms& terms);

}  // namespace tare
