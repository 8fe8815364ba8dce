// What the analyses conclude, and the words that they say it in.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "comm/record/record.h"
#include "tare/diagnosis.h"

namespace tare::record {

using Records = std::vector<const Record*>;

struct Finding {
  Fault fault = Fault::kUnknown;
  Records culprits;
  std::vector<std::string> evidence;
};

std::optional<Finding> find_hang(const Job& job, double patience_seconds);
std::optional<Finding> find_slowness(const Job& job);
/// A hang, or else slowness.
Diagnosis diagnose(const Job& job, double patience_seconds);

/// In the Trace Event Format, which Perfetto reads.
std::string format_timeline(const Job& job);

// These hold printable ASCII alone, without quotes or backslashes, whatever the record holds.

/// "all_reduce of 1024 BF16, codec fp8"
std::string describe(const Call& call);
/// "rank 3 (pid 812 on node7)"
std::string describe(const Record& record);
/// "ranks 0-2, 5", cut short if long.
std::string describe_ranks(std::vector<int> ranks);
std::string describe_ranks(const Records& records);
/// "2.5 s", "31 ms"
std::string describe_time(double nanoseconds);

}  // namespace tare::record
