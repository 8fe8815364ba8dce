// Finding the records of one job in a folder that may hold many.
#include <algorithm>
#include <map>
#include <set>
#include <system_error>

#include "comm/record/record.h"
#include "core/error.h"

namespace tare::record {
namespace {

namespace fs = std::filesystem;

constexpr int kMaxDepth = 4;
constexpr int64_t kMaxNames = 4 * int64_t{kMaxRanks};
constexpr size_t kMaxNotes = 8;
/// The entries read of a whole job, unless that would leave each record too few to judge by.
constexpr int64_t kEntriesOfJob = 1 << 19;
constexpr int64_t kLeastEntries = 48;

struct Found {
  fs::path path;
  Header header;
};

/// The files of each group, by rank.
using Listing = std::map<uint64_t, std::map<int, Found>>;

/// Of two copies of a record, the later is kept.
void add(Listing& listing, const fs::path& path) {
  const Header header = read_header(file_bytes(path));
  auto& group = listing[header.group];
  if (!group.empty() && group.begin()->second.header.ranks != header.ranks) {
    fail("{} is of a group of {} ranks, and {} says {}", path.string(), header.ranks,
         group.begin()->second.path.string(), group.begin()->second.header.ranks);
  }
  Found& found = group[header.rank];
  if (found.header.heartbeat <= header.heartbeat) found = {path, header};
}

Listing list_records(const fs::path& folder, std::vector<std::string>& problems) {
  Listing listing;
  std::error_code code;
  int64_t names = 0;
  fs::recursive_directory_iterator file(folder, fs::directory_options::skip_permission_denied,
                                        code);
  for (; !code && file != fs::end(file); file.increment(code)) {
    if (++names > kMaxNames) fail("{} holds more than {} files", folder.string(), kMaxNames);
    if (file.depth() == kMaxDepth) file.disable_recursion_pending();
    if (file->path().extension() != kExtension) continue;
    try {
      add(listing, file->path());
    } catch (const Error& error) {
      problems.emplace_back(error.what());
    }
  }
  if (code) fail("cannot read {}: {}", folder.string(), code.message());
  if (listing.empty() && problems.empty()) fail("{} holds no records", folder.string());
  if (listing.empty()) throw Error(problems.front());
  return listing;
}

uint64_t latest_group(const Listing& listing) {
  const auto last_seen = [](const auto& group) {
    const Header& header = group.second.begin()->second.header;
    return header.began + header.heartbeat;
  };
  return std::ranges::max_element(listing, {}, last_seen)->first;
}

/// The groups that a chain of shared processes joins to `first`.
std::set<uint64_t> groups_joined_to(uint64_t first, const Listing& listing) {
  std::map<Process, std::vector<uint64_t>> groups_of;
  for (const auto& [group, files] : listing) {
    for (const auto& [rank, found] : files) groups_of[found.header.process].push_back(group);
  }
  std::set<uint64_t> joined = {first};
  for (std::vector<uint64_t> pending = {first}; !pending.empty();) {
    const auto& files = listing.at(pending.back());
    pending.pop_back();
    for (const auto& [rank, found] : files) {
      for (const uint64_t group : std::exchange(groups_of[found.header.process], {})) {
        if (joined.insert(group).second) pending.push_back(group);
      }
    }
  }
  return joined;
}

/// A launcher's variable may number machines rather than processes.
void make_job_ranks_distinct(Group& group) {
  std::set<int> seen;
  for (const Record& record : group.records) seen.insert(record.header.job_rank);
  if (seen.size() == group.records.size()) return;
  for (Record& record : group.records) record.header.job_rank = record.header.rank;
}

}  // namespace

Job read_job(const fs::path& folder, std::optional<uint64_t> group) {
  Job job;
  const Listing listing = list_records(folder, job.notes);
  if (group && !listing.contains(*group)) fail("this job's records have left {}", folder.string());
  const std::set<uint64_t> ids = groups_joined_to(group ? *group : latest_group(listing), listing);

  int64_t files = 0;
  for (const uint64_t id : ids) files += std::ssize(listing.at(id));
  const int64_t most_entries = std::max(kEntriesOfJob / files, kLeastEntries);
  const Process observer = this_process();
  for (const uint64_t id : ids) {
    Group read;
    for (const auto& [rank, found] : listing.at(id)) {
      try {
        Record record = read_record(file_bytes(found.path), most_entries);
        if (record.header.checksum != found.header.checksum) {
          fail("{} was replaced while it was being read", found.path.string());
        }
        record.life = life_of(record.header.process, observer);
        read.records.push_back(std::move(record));
      } catch (const Error& error) {
        job.notes.emplace_back(error.what());
      }
    }
    make_job_ranks_distinct(read);
    if (!read.records.empty()) job.groups.push_back(std::move(read));
  }
  if (job.groups.empty()) throw Error(job.notes.back());

  if (const size_t damaged = job.notes.size(); damaged > kMaxNotes) {
    job.notes.resize(kMaxNotes);
    job.notes.push_back(fmt::format("{} more records cannot be read", damaged - kMaxNotes));
  }
  if (ids.size() < listing.size()) {
    job.notes.push_back(fmt::format("this is the latest job in {}; groups of other jobs: {}",
                                    folder.string(), listing.size() - ids.size()));
  }
  return job;
}

}  // namespace tare::record
