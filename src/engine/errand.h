// Ways for others to reach KV pages on the engine's thread, between its steps.
#pragma once

#include <atomic>
#include <future>
#include <memory>
#include <vector>

#include "engine/page_pool.h"

namespace tare {

/// Sees a sequence's pages after each of its steps, and is destroyed when that has finished.
class Tap {
 public:
  virtual ~Tap() = default;

  virtual void after_step(const PageList& list) = 0;
};

/// Pages that belong to no sequence. The engine recalls them when nothing else can run.
struct Loan {
  PageList list;
  std::atomic<bool> recalled = false;
};
using Loans = std::vector<std::shared_ptr<Loan>>;

/// What it throws goes to its future.
using Errand = std::packaged_task<void(PagePool& pool, Loans& loans)>;

}  // namespace tare
