// One operation that has not finished, and who is to blame for it.
#pragma once

#include <cstdint>
#include <vector>

#include "comm/record/finding.h"

namespace tare::record {

/// A rank's part in an operation.
struct Part {
  const Record* record;
  const Entry* entry;

  [[nodiscard]] bool is_complete() const { return entry->outcome == Outcome::kComplete; }
  /// For how long the rank is known to have waited without progress.
  [[nodiscard]] int64_t idle() const {
    return record->duration_of(*entry) - (entry->last_event - entry->entered);
  }
};

struct Stall {
  const Group* group;
  std::vector<Part> parts;  // at least one is not complete
  Records laggards;         // they have not entered
  int missing = 0;          // those that should take part, and have no record

  /// The unfinished part that has been idle longest.
  [[nodiscard]] const Part& longest() const;
  /// "operation 41 (all_reduce of 1024 BF16) is unfinished on ranks 0-2, idle for up to 5.0 s"
  [[nodiscard]] std::string describe() const;
};

/// Judges by this operation alone.
Finding judge(const Stall& stall);

}  // namespace tare::record
