// Records as they are read back, and the job that they describe.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "comm/record/format.h"
#include "comm/record/process.h"
#include "io/byte_source.h"

namespace tare::record {

struct Record {
  Header header;
  std::vector<Peer> peers;     // by rank
  std::vector<Entry> entries;  // the latest, oldest first
  Life life = Life::kUnknown;

  /// The same for one rank in all its groups, even where ranks are threads.
  [[nodiscard]] std::pair<Process, int> owner() const { return {header.process, header.job_rank}; }
  /// Zeros for a rank that it has not dealt with.
  [[nodiscard]] Peer peer(int64_t rank) const;
  /// From an operation's entry to its end, or to the rank's last sign of life.
  [[nodiscard]] int64_t duration_of(const Entry& entry) const;
};

struct Group {
  std::vector<Record> records;  // by rank: at least one, and not always all

  [[nodiscard]] int ranks() const { return records.front().header.ranks; }
  /// Null if that rank's record is missing.
  [[nodiscard]] const Record* find(int64_t rank) const;
};

/// Groups that have processes in common.
struct Job {
  std::vector<Group> groups;
  std::vector<std::string> notes;
};

Header read_header(const ByteSource& file);
/// The rank may be writing it meanwhile. Entries that it overwrites are left out.
Record read_record(const ByteSource& file, int64_t most_entries);

/// The job that `group` is part of, or else the latest one.
Job read_job(const std::filesystem::path& folder, std::optional<uint64_t> group = {});

}  // namespace tare::record
