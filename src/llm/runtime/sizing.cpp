#include "llm/runtime/sizing.h"

#include <algorithm>

#include "core/error.h"

namespace tare {
namespace {

constexpr int kMaxSequences = 4096;
constexpr int kMaxStepTokens = 65536;
constexpr int64_t kMaxPages = 1 << 24;
/// Rows of logits in a step for scoring prompts. Each takes up to a megabyte.
constexpr int kScoresPerStep = 64;
/// A host's memory is shared with everything else, so by default little is kept for the cache.
constexpr int64_t kMaxHostCacheBytes = int64_t{2} << 30;
constexpr int kPooledTokens = 4096;
constexpr int kSnapshotsASequence = 4;

/// The bytes that the pool may take.
int64_t allowance(const EngineOptions& options, int context, int64_t spare_bytes,
                  const Memory& memory) {
  if (options.kv_bytes > memory.room) {
    fail("a KV pool of {} does not fit in the {} of memory that the model leaves",
         describe_bytes(options.kv_bytes), describe_bytes(std::max<int64_t>(memory.room, 0)));
  }
  if (options.kv_bytes > 0) return options.kv_bytes;
  if (options.memory_fraction > 0) {
    const double withheld =
        (1 - options.memory_fraction) * static_cast<double>(memory.before_loading);
    return memory.room - static_cast<int64_t>(withheld);
  }
  const int64_t context_bytes = memory.sequence_bytes(context);
  // The prefix cache has a use for the pages that windows have passed.
  const int64_t passed =
      int64_t{pages_for(context)} * memory.layout.tables() - memory.layout.pages_held(context);
  const int64_t whole_bytes =
      context_bytes + (options.prefix_cache ? passed * memory.page_bytes : 0);
  // Half is left for others, unless the model is split, or a context that was asked for needs more.
  const int64_t asked = options.max_context > 0 ? context_bytes : 0;
  const int64_t share = memory.is_split
                            ? memory.room
                            : std::max(memory.room / 2, std::min(asked, memory.room / 10 * 9));
  // Texts that are pooled hold pages only within a step.
  if (options.task == ModelTask::kEmbed) {
    const int64_t short_texts = options.max_sequences + pages_for(kPooledTokens);
    return std::min(share, context_bytes + short_texts * memory.sequence_bytes(1));
  }
  return std::min(share, whole_bytes * options.max_sequences + spare_bytes);
}

/// The slots and spare copies of a lossy pool of `bytes`. If memory is short they take an eighth of
/// it, or less if a context needs that.
PoolOptions share_out_copies(int sequences, int spare, int context, int64_t bytes,
                             const Memory& memory) {
  if (memory.copy_bytes == 0) return {};
  const int64_t context_bytes = memory.layout.pages_held(context) * memory.page_bytes;
  const int64_t share =
      std::min(std::max(bytes / 8, bytes - sequences * context_bytes), bytes - context_bytes);
  const auto copies =
      static_cast<int>(std::clamp<int64_t>(share / memory.copy_bytes, 2, 2 * sequences + spare));
  const int sequence_slots = std::clamp((copies - std::min(spare, copies / 3)) / 2, 1, sequences);
  return {.sequence_slots = sequence_slots, .spare_copies = copies - 2 * sequence_slots};
}

/// The slots and snapshots for recurrent states in a pool of `bytes`. If memory is short they take
/// half of it, or less if a context needs that, but a context that may shrink leaves them a
/// quarter.
StateOptions share_out_states(const EngineOptions& options, int snapshots, int64_t context_bytes,
                              int64_t bytes, const Memory& memory) {
  if (memory.state_bytes == 0) return {};
  const int sequences = options.max_sequences;
  const int64_t pages_bytes = context_bytes - memory.state_bytes;
  int64_t share =
      std::min(std::max(bytes / 2, bytes - sequences * pages_bytes), bytes - pages_bytes);
  if (options.max_context == 0) share = std::max(share, bytes / 4);
  const auto slots =
      static_cast<int>(std::clamp<int64_t>(share / memory.state_bytes, 1, sequences + snapshots));
  const int sequence_slots = std::min(slots - std::min(snapshots, slots / 2), sequences);
  return {sequence_slots, slots - sequence_slots};
}

/// What the prefix cache may commit for its own sake, in pages and again in snapshots.
int64_t cache_allowance(const EngineOptions& options, const Memory& memory) {
  const bool is_shared =
      memory.device == Device::kCpu && options.kv_bytes == 0 && options.memory_fraction == 0;
  return is_shared ? std::min(memory.room / 8, kMaxHostCacheBytes) : memory.room;
}

int wanted_snapshots(const EngineOptions& options, const Memory& memory) {
  if (memory.state_bytes == 0 || !options.prefix_cache) return 0;
  const int most = kSnapshotsASequence * (options.max_sequences + 1);
  return static_cast<int>(
      std::clamp<int64_t>(cache_allowance(options, memory) / memory.state_bytes, 2, most));
}

/// The most tokens, up to `wanted`, for which so many pages are enough.
int longest_context(const PageLayout& layout, int64_t pages, int wanted) {
  if (layout.pages_held(wanted) <= pages) return wanted;
  int64_t blocks = pages / layout.tables();
  if (blocks >= layout.window_blocks()) {
    blocks = (pages - int64_t{layout.window_tables} * layout.window_blocks()) / layout.full_tables;
  }
  return static_cast<int>(blocks * kPageTokens);
}

}  // namespace

int wanted_context(const EngineOptions& options, int model_context) {
  return options.max_context > 0 ? options.max_context : model_context;
}

void Memory::describe(KvStore& kv) {
  page_bytes = kv.page_bytes();
  copy_bytes = kv.copy_bytes();
  state_bytes = kv.states().slot_bytes();
  layout = kv.layout();
}

KvOptions kv_options(const EngineOptions& options, int model_context) {
  return {options.kv, options.kv_exact_layers, wanted_context(options, model_context)};
}

void check_options(const EngineOptions& options, int model_context) {
  if (options.max_context < 0 || options.max_context > model_context) {
    fail("max_context is {}, but the model's context is {} tokens", options.max_context,
         model_context);
  }
  if (options.max_sequences < 1 || options.max_sequences > kMaxSequences) {
    fail("max_sequences must be from 1 to {}, but is {}", kMaxSequences, options.max_sequences);
  }
  if (options.step_tokens < 0 || options.step_tokens > kMaxStepTokens) {
    fail("step_tokens must be from 0 to {}, but is {}", kMaxStepTokens, options.step_tokens);
  }
  if (!options.kv_calibration.empty() && options.kv != KvFormat::kPq) {
    fail("kv_calibration is for the codebooks of kv pq, and no other format has any");
  }
  if (options.kv_bytes < 0) fail("kv_bytes must be at least 0, but is {}", options.kv_bytes);
  if (!(options.memory_fraction >= 0 && options.memory_fraction <= 1)) {
    fail("memory_fraction must be from 0 to 1, but is {}", options.memory_fraction);
  }
}

StepLimits step_limits(const EngineOptions& options, int piece_rows, int model_context) {
  const int64_t most = int64_t{wanted_context(options, model_context)} * options.max_sequences;
  const int asked = options.step_tokens > 0 ? options.step_tokens : piece_rows;
  const auto tokens = static_cast<int>(std::min<int64_t>(asked, most));
  return {.sequences = options.max_sequences,
          .budget = {.tokens = tokens, .scores = std::min(tokens, kScoresPerStep)}};
}

PoolSize size_pool(const EngineOptions& options, int model_context, const Memory& memory,
                   int step_tokens) {
  const int wanted = wanted_context(options, model_context);
  const int64_t context_bytes = memory.sequence_bytes(wanted);
  const int spare = pages_for(step_tokens);
  const int snapshots = wanted_snapshots(options, memory);
  const int64_t spare_bytes =
      spare * (memory.copy_bytes + memory.layout.window_tables * memory.page_bytes) +
      snapshots * memory.state_bytes;
  const int64_t bytes = std::max<int64_t>(allowance(options, wanted, spare_bytes, memory), 0);
  const StateOptions states = share_out_states(options, snapshots, context_bytes, bytes, memory);
  const int64_t left = bytes - states.slots() * memory.state_bytes;
  const int sequences = states.sequence_slots > 0 ? states.sequence_slots : options.max_sequences;
  PoolOptions pool = share_out_copies(sequences, spare, wanted, left, memory);
  pool.states = states;
  pool.layout = memory.layout;
  const int64_t pages = std::clamp<int64_t>(
      (left - pool.copies() * memory.copy_bytes) / memory.page_bytes, 0, kMaxPages);

  PoolSize size{.pool = pool, .context = longest_context(memory.layout, pages, wanted)};
  if (size.context < wanted) {
    const std::string cause =
        fmt::format("a context of {} tokens needs {} of KV cache, and there is room for {}", wanted,
                    describe_bytes(context_bytes), describe_bytes(bytes));
    if (options.max_context > 0 || size.context == 0) throw Error(cause);
    size.note = fmt::format("the context is shrunk to {} tokens to fit: {}", size.context, cause);
  }

  const int64_t cached =
      std::clamp<int64_t>(cache_allowance(options, memory) / memory.page_bytes, 1, pages);
  size.pool.pages = static_cast<int>(pages);
  size.pool.cached_pages = options.prefix_cache ? static_cast<int>(cached) : 0;
  return size;
}

}  // namespace tare
