// Lets one event loop wait for many generations.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "tare/error.h"

namespace tare {

/// A list of ids, and a file descriptor that is readable while it is not empty. Any thread may
/// call any method, and none blocks.
class TARE_API Notifier {
 public:
  Notifier();
  ~Notifier();

  /// For poll, epoll or asyncio's add_reader. Neither read nor close it.
  [[nodiscard]] int descriptor() const;
  /// Empties the list. Call Generation::poll on each of these: an id comes again
  /// only once its news has been read.
  std::vector<std::uint64_t> take();
  /// Adds an id. Engines call this.
  void post(std::uint64_t id);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tare
