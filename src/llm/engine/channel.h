// What a Generation and the engine's thread share.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>

#include "core/ending.h"
#include "llm/engine/admission.h"
#include "llm/engine/inbox.h"
#include "tare/request.h"

namespace tare {

/// It checks the caller's changes on the caller's thread, so that a bad one throws there.
class Channel {
 public:
  Channel(const Request& request, std::shared_ptr<const Terms> terms, std::shared_ptr<Inbox> inbox);

  [[nodiscard]] uint64_t id() const { return id_; }
  [[nodiscard]] const Process& process() const { return process_; }

  /// For the engine's thread. Empties the lists of `pending`.
  void deliver(Output& pending);

  // As in Generation.
  Output next();
  std::optional<Output> next(std::chrono::duration<double> timeout);
  Output wait();
  void cancel();
  void append(std::span<const Token> tokens);
  void close_prompt();
  void supply_mask(std::span<const uint32_t> words);

 private:
  [[nodiscard]] bool finished() const { return unread_.finish_reason != FinishReason::kNone; }
  /// Whether the notifier should hear of the pending output now.
  bool is_due();
  Output take();

  const Process process_;
  const uint64_t id_;
  const std::shared_ptr<const Terms> terms_;
  const std::shared_ptr<Inbox> inbox_;
  const std::shared_ptr<Notifier> notifier_;
  const std::chrono::duration<double> notify_period_;
  const bool answered_;
  const bool masked_;

  std::mutex mutex_;
  std::condition_variable on_pending_;
  std::condition_variable on_finish_;  ///< So that whoever wants only the end sleeps until then.
  Output unread_;
  bool has_pending_ = false;
  bool notified_ = false;
  int64_t last_period_ = -1;
  bool open_;
  int prompt_length_;
  int masks_ = 0;
};

}  // namespace tare
