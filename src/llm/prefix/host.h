// What exports and imports need of an engine.
#pragma once

#include <mutex>
#include <optional>

#include "llm/kv/page_images.h"
#include "llm/prefix/model_digest.h"
#include "llm/runtime/loaded_model.h"

namespace tare {

/// An engine holds back a prompt's last token, and reads the one before it even if it is cached.
/// So a prefix is computed as part of a sequence that is longer by so many tokens.
constexpr int kSpareTokens = 2;

/// Any thread may use it.
class PrefixHost {
 public:
  /// It must outlive the loop's thread, so `loop` may be yet to be constructed.
  PrefixHost(const ModelDigest& digest, const Graph& graph, LoadedModel& model, Loop& loop);

  /// Throws if the prefix cache is off. The first call reads the weights again.
  static PrefixHost& of(Engine& engine);

  [[nodiscard]] const prefix::Identity& identity() const { return identity_; }
  [[nodiscard]] const PageConverter& converter() const { return *converter_; }
  [[nodiscard]] const Terms& terms() const { return model_.loop_options().terms; }
  /// A prompt's angles are settled once it is longer than this.
  [[nodiscard]] int short_context() const {
    const RopeScaling& rope = model_.loop_options().pool.rope;
    return rope.dynamic_factor > 0 ? terms().context : rope.short_context;
  }
  [[nodiscard]] Loop& loop() const { return loop_; }

 private:
  void prepare();

  const ModelDigest& digest_;
  std::vector<std::vector<float>> frequencies_;  ///< Of each layer's keys.
  LoadedModel& model_;
  Loop& loop_;
  std::mutex mutex_;  ///< Guards the making of the next two.
  prefix::Identity identity_;
  std::optional<PageConverter> converter_;
};

inline PageTable table_of(const PageList& list, int state_slot) {
  return {list.pages, list.copies.empty() ? -1 : list.copies[0], state_slot};
}

/// The whole pages before a prompt's last token.
inline std::span<const Token> movable_part(std::span<const Token> prompt) {
  return prompt.first(prompt.empty() ? 0 : (prompt.size() - 1) / kPageTokens * kPageTokens);
}

}  // namespace tare
