// Fits the KV pool and the context to the memory that the weights have left.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "llm/kv/kv_store.h"
#include "llm/kv/page_pool.h"
#include "llm/scheduler/scheduler.h"
#include "tare/engine.h"

namespace tare {

/// Throws if an option is out of range. A model's own context is `model_context`.
void check_options(const EngineOptions& options, int model_context);

int wanted_context(const EngineOptions& options, int model_context);

KvOptions kv_options(const EngineOptions& options, int model_context);

/// A step holds `piece_rows` tokens of prompt, unless the options say otherwise.
StepLimits step_limits(const EngineOptions& options, int piece_rows, int model_context);

struct Memory {
  Device device = Device::kCpu;
  int64_t before_loading = 0;  ///< What was free then.
  int64_t room = 0;            ///< What is free beside the weights and the workspace.
  int64_t page_bytes = 0;
  int64_t copy_bytes = 0;   ///< Of a page's exact copy, if the cache is lossy.
  int64_t state_bytes = 0;  ///< Of a sequence's recurrent state, if it has one.
  bool is_split = false;    ///< Whether weights have left the device to make that room.
  PageLayout layout = {};

  /// Sets the sizes and the layout.
  void describe(KvStore& kv);
  /// What a sequence of so many tokens holds between steps.
  [[nodiscard]] int64_t sequence_bytes(int tokens) const {
    return layout.pages_held(tokens) * page_bytes + 2 * copy_bytes + state_bytes;
  }
};

struct PoolSize {
  PoolOptions pool;
  int context = 0;
  std::optional<std::string> note;
};

/// Throws if what the options ask for does not fit, or if not even one page does.
PoolSize size_pool(const EngineOptions& options, int model_context, const Memory& memory,
                   int step_tokens = 0);

}  // namespace tare
