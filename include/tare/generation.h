// The handle of a submitted request.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "tare/error.h"
#include "tare/request.h"

namespace tare {

class Channel;

/// Destroying it cancels the request. It may outlive its engine, and any thread may call any
/// method. Tokens wait here until they are read: the engine never waits for a reader.
class TARE_API Generation {
 public:
  /// For engines: see Engine::submit.
  explicit Generation(std::shared_ptr<Channel> channel);
  Generation(Generation&&) noexcept = default;
  Generation& operator=(Generation&& other) noexcept;
  ~Generation();

  /// Unique in the process. It is what a Notifier is given.
  [[nodiscard]] std::uint64_t id() const;

  /// Blocks until there is news, and returns all of it. Once the request has finished, every call
  /// returns at once, with the finish reason. A failure is reported there, and not thrown.
  Output next();
  /// The same, but gives up after `timeout`.
  std::optional<Output> next(std::chrono::duration<double> timeout);
  /// The same, but never blocks.
  std::optional<Output> poll();
  /// Blocks until the end, and returns all that has not been read. Throws if the request failed.
  Output wait();

  /// Returns at once. The request ends with kCancelled after the step in progress, if not before.
  void cancel();

  /// Adds to an open prompt. Throws, changing nothing, if the tokens are invalid or do not fit.
  void append(std::span<const Token> tokens);
  /// Starts the answer to an open prompt. Throws if that is empty.
  void close_prompt();
  /// Restricts the next token of a masked request: t is allowed if bit t % 32 of word t / 32 is
  /// set, and missing words are zero. Give one after submitting, and one after each token.
  void supply_mask(std::span<const std::uint32_t> words);

 private:
  std::shared_ptr<Channel> channel_;
};

}  // namespace tare
