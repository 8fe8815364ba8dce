// Ways for others to reach KV pages on the engine's thread, between its steps.
#pragma once

#include <atomic>
#include <future>
#include <memory>
#include <vector>

#include "llm/kv/page_pool.h"

namespace tare {

/// Sees a sequence's pages each time that more of them are shared, before its window moves on.
/// It is destroyed when that sequence has finished.
class Tap {
 public:
  virtual ~Tap() = default;

  virtual void see(const PageList& list) = 0;
  /// The first block that it has yet to see.
  [[nodiscard]] virtual int next_block() const = 0;
  /// A number of tokens that no chunk may pass without ending there, or zero.
  [[nodiscard]] virtual int pause_at() const = 0;
};

/// Pages that belong to no sequence. The engine recalls them when nothing else can run.
struct Loan {
  PageList list;
  std::atomic<bool> recalled = false;
};
using Loans = std::vector<std::shared_ptr<Loan>>;

/// What it throws goes to its future.
using Task = std::packaged_task<void(PagePool& pool, Loans& loans)>;

}  // namespace tare
