// A process for each rank, and in it a track for each group. Operations that overlap get more.
#include <algorithm>
#include <iterator>
#include <limits>

#include "comm/record/finding.h"
#include "core/error.h"

namespace tare::record {
namespace {

constexpr size_t kMaxTracks = 64;
constexpr std::array<const char*, 3> kOutcomes = {"open", "complete", "failed"};

template <class... Args>
void append(std::string& text, fmt::format_string<Args...> format, Args&&... args) {
  fmt::format_to(std::back_inserter(text), format, std::forward<Args>(args)...);
}

void add_record(std::string& text, const Record& record, size_t group, int64_t origin) {
  const Header& header = record.header;
  append(text, R"({{"ph":"M","name":"process_name","pid":{},"args":{{"name":"{}"}}}})",
         header.job_rank + 1L, describe(record));
  std::vector<int64_t> track_ends;
  for (const Entry& entry : record.entries) {
    const auto is_free = [&](int64_t end) { return end <= entry.entered; };
    const size_t track = std::min<size_t>(
        std::ranges::find_if(track_ends, is_free) - track_ends.begin(), kMaxTracks - 1);
    const size_t thread = group * kMaxTracks + track + 1;
    if (track == track_ends.size()) {
      track_ends.push_back(0);
      append(text, R"(,{{"ph":"M","name":"thread_name","pid":{},"tid":{},)", header.job_rank + 1L,
             thread);
      append(text, R"("args":{{"name":"group {:016x}"}}}})", header.group);
    }
    const int64_t duration = record.duration_of(entry);
    track_ends[track] = entry.entered + duration;
    append(text,
           ",\n"
           R"({{"ph":"X","name":"{}","pid":{},"tid":{},"ts":{:.3f},"dur":{:.3f},)",
           describe(entry.call), header.job_rank + 1L, thread,
           (header.began - origin + entry.entered) / 1e3, duration / 1e3);
    append(text, R"("args":{{"sequence":{},"outcome":"{}","sent":{},"received":{})", entry.sequence,
           kOutcomes.at(static_cast<size_t>(entry.outcome)), entry.sent, entry.received);
    if (entry.peer != kNobody) append(text, R"(,"peer":{})", entry.peer);
    for (const Wait& wait : entry.waits) {
      if (wait.peer == kNobody) continue;
      append(text, R"(,"microseconds waiting on {}":{})", wait.peer, wait.microseconds);
    }
    text += "}}";
  }
}

}  // namespace

std::string format_timeline(const Job& job) {
  int64_t origin = std::numeric_limits<int64_t>::max();
  for (const Group& group : job.groups) {
    for (const Record& record : group.records) origin = std::min(origin, record.header.began);
  }
  std::string text = R"({"traceEvents":[)";
  for (size_t group = 0; group < job.groups.size(); ++group) {
    for (const Record& record : job.groups[group].records) {
      text += text.back() == '[' ? "\n" : ",\n";
      add_record(text, record, group, origin);
    }
  }
  return text + "\n]}\n";
}

}  // namespace tare::record
