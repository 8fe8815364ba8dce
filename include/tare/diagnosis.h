// Which rank hangs or is slow, and why, from the records that tare::Recorder keeps.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "tare/error.h"

namespace tare {

enum class Fault : std::uint8_t {
  kNone,
  kUnknown,  // something is wrong, but the records do not show what
  kNeverEntered,
  kMismatch,
  kBrokenLink,  // or a device or process that stopped inside an operation
  kSlowCompute,
  kSlowLink,
  kSlowBoth,
};

/// "never_entered"
TARE_API std::string_view name_of(Fault fault);

struct DiagnosisOptions {
  /// An open operation hangs once it has gone without progress for this long.
  double patience_seconds = 5;
  /// Where to write a timeline for ui.perfetto.dev, if anywhere.
  std::filesystem::path timeline;
  bool replace_timeline = false;
};

struct Diagnosis {
  Fault fault = Fault::kNone;
  /// Those at fault, by their rank in the job. Empty if the records do not single any out.
  std::vector<int> ranks;
  /// "rank 3: never entered"
  std::string summary;
  std::vector<std::string> evidence;
  /// What was left out: damaged or missing records, and earlier jobs.
  std::vector<std::string> notes;
  int groups = 0;
  int records = 0;
};

/// Where ranks on this machine keep their records unless told otherwise.
TARE_API std::filesystem::path record_folder();

/// Diagnoses the latest job that has records in or below `folder`. The job may still be running.
TARE_API Diagnosis diagnose(const std::filesystem::path& folder,
                            const DiagnosisOptions& options = {});

}  // namespace tare
