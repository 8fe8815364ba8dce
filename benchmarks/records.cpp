// What recording costs an operation, and how long the records of 10,000 ranks take to diagnose.
#include <fmt/format.h>
#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <filesystem>

#include "tare/diagnosis.h"
#include "tare/recorder.h"

namespace {

using namespace tare;
using Clock = std::chrono::steady_clock;

constexpr Signature kSum = {"all_reduce", 1 << 20, "BF16", "fp8"};

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

/// The calls that a communicator makes for that many exchanges, each with one peer.
void record_operation(Recorder& recorder, int first_peer, int ranks, int exchanges) {
  const Recorder::Ticket ticket = recorder.enter(kSum);
  for (int i = 0; i < exchanges; ++i) {
    const int peer = (first_peer + i) % ranks;
    recorder.post(peer, 4096, 0);
    recorder.post(peer, 0, 4096);
    recorder.await(ticket, peer);
    recorder.progress(ticket, peer, 4096, 4096);
  }
  recorder.complete(ticket);
}

void time_recording(const std::filesystem::path& folder) {
  constexpr int kOperations = 50'000;
  Recorder recorder({.ranks = 8, .folder = folder});
  for (const int exchanges : {1, 21, 259}) {
    const Clock::time_point start = Clock::now();
    for (int i = 0; i < kOperations; ++i) record_operation(recorder, 1, 8, exchanges);
    fmt::print("recording an operation of {} exchanges: {:.2f} us\n", exchanges,
               seconds_since(start) / kOperations * 1e6);
  }
}

void time_diagnosis(const std::filesystem::path& folder, bool hangs) {
  constexpr int kRanks = 10'000;
  for (int rank = 0; rank < kRanks; ++rank) {
    Recorder recorder({.rank = rank, .ranks = kRanks, .job_rank = rank, .folder = folder});
    for (int i = 0; i < 100; ++i) record_operation(recorder, rank + 1, kRanks, 16);
    if (hangs && rank != 7777) recorder.fail(recorder.enter(kSum));
  }
  sync();  // Or writing them would be timed too.
  const Clock::time_point start = Clock::now();
  const Diagnosis found = diagnose(folder);
  fmt::print("{} records in {:.2f} s: {}\n", found.records, seconds_since(start), found.summary);
  std::filesystem::remove_all(folder);
}

}  // namespace

int main() {
  std::string folder = std::filesystem::temp_directory_path() / "tare-records-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) throw Error("cannot create " + folder);
  time_recording(folder);
  std::filesystem::remove_all(folder);
  for (const bool hangs : {true, false}) time_diagnosis(folder, hangs);
}
