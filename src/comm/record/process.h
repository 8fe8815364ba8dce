// Who a process is, and whether it still runs.
#pragma once

#include <cstdint>

#include "comm/record/format.h"

namespace tare::record {

/// kUnknown: on another machine, or in another container.
enum class Life : uint8_t { kUnknown, kRunning, kFrozen, kGone };

Process this_process();
/// `observer` is this process.
Life life_of(const Process& process, const Process& observer);

}  // namespace tare::record
