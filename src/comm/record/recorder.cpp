#include "tare/recorder.h"

#include <fmt/ranges.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <optional>
#include <random>
#include <thread>
#include <vector>

#include "comm/record/finding.h"
#include "comm/record/folder.h"
#include "comm/record/format.h"
#include "comm/record/process.h"
#include "core/error.h"

namespace tare {
namespace {

using namespace record;
using Clock = std::chrono::steady_clock;

constexpr uint32_t kEntrySlots = 2048;
constexpr int kPeerSlots = 4096;
/// In a larger group only the first two ranks read the records, which spares a shared disk.
constexpr int kMostReaders = 256;

int job_rank_of(const RecorderOptions& options) {
  if (options.job_rank >= 0) return options.job_rank;
  for (const char* name : {"RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK"}) {
    if (const char* value = std::getenv(name)) {
      return std::clamp<int64_t>(std::strtol(value, nullptr, 10), 0, kMaxRanks - 1);
    }
  }
  return options.rank;
}

Header header_for(const RecorderOptions& options) {
  if (options.rank < 0 || options.rank >= options.ranks || options.ranks > kMaxRanks) {
    fail("cannot record rank {} of {}: groups have 1 to {} ranks, numbered from 0", options.rank,
         options.ranks, kMaxRanks);
  }
  const std::chrono::nanoseconds began = std::chrono::system_clock::now().time_since_epoch();
  Header header{.rank = options.rank,
                .ranks = options.ranks,
                .job_rank = job_rank_of(options),
                .peer_slots = static_cast<uint32_t>(std::min(options.ranks, kPeerSlots)),
                .entry_slots = kEntrySlots,
                .group = options.group,
                .began = began.count(),
                .process = this_process()};
  if (gethostname(header.host.letters.data(), header.host.letters.size()) != 0) header.host = {};
  header.checksum = checksum_of(header);
  return header;
}

/// A reader that sees this value also sees all that was written before it.
template <class T>
void publish(T& field, T value) {
  std::atomic_ref(field).store(value, std::memory_order_release);
}

/// Adds to a peer's wait, or puts it in place of a shorter one.
void charge(Entry& entry, int peer, int64_t nanoseconds) {
  const int64_t microseconds = nanoseconds / 1000;
  auto* wait = std::ranges::find(entry.waits, peer, &Wait::peer);
  if (wait == entry.waits.end()) {
    wait = std::ranges::min_element(entry.waits, {}, &Wait::microseconds);
    if (wait->microseconds > microseconds) return;
    *wait = {.peer = peer};
  }
  wait->microseconds = std::min<int64_t>(wait->microseconds + microseconds, UINT32_MAX);
}

}  // namespace

struct Recorder::State {
  explicit State(const RecorderOptions& options) {
    const Header first = header_for(options);
    slot_of_peer.assign(options.ranks, kNobody);
    const std::filesystem::path root = options.folder.empty() ? named_root() : options.folder;
    if (root.empty()) {
      map_privately(first);
    } else {
      mapping.emplace(root, first);
    }
    header = reinterpret_cast<Header*>(mapping->bytes().data());
    peers = reinterpret_cast<Peer*>(header + 1);
    entries = reinterpret_cast<Entry*>(peers + header->peer_slots);
    heart = std::thread([this] { beat(); });
  }

  void map_privately(const Header& first) {
    try {
      const std::filesystem::path root = private_root();
      prune(root);
      mapping.emplace(root, first);
    } catch (const std::runtime_error& error) {
      why_in_memory = error.what();
      mapping.emplace("", first);
    }
  }

  /// Shows for how long the process went on after its last event.
  void beat() {
    std::unique_lock lock(mutex);
    const auto is_closed = [this] { return header->closed != 0; };
    for (int64_t beats = 1; !wake.wait_for(lock, std::chrono::nanoseconds(kHeartbeat), is_closed);
         ++beats) {
      publish(header->heartbeat, now());
      if (beats % 10 != 0) continue;
      lock.unlock();
      mapping->share();
      lock.lock();
    }
  }

  [[nodiscard]] int64_t now() const {
    return std::chrono::nanoseconds(Clock::now() - began).count();
  }

  /// Null if it has ended, or the ring has passed over it.
  [[nodiscard]] Entry* open_entry(Ticket ticket) const {
    Entry& entry = entries[ticket % kEntrySlots];
    return entry.number == ticket + 1 && entry.outcome == Outcome::kOpen ? &entry : nullptr;
  }

  void require_peer(int rank) const {
    if (rank < 0 || rank >= header->ranks) {
      tare::fail("rank {} is not in a group of {}", rank, header->ranks);
    }
  }

  /// Null once the table is full.
  Peer* peer(int rank) {
    require_peer(rank);
    int& slot = slot_of_peer[rank];
    if (slot == kNobody) {
      if (header->peers == header->peer_slots) return nullptr;
      slot = header->peers;
      peers[slot].rank = rank;
      publish(header->peers, header->peers + 1);
    }
    return &peers[slot];
  }

  const Clock::time_point began = Clock::now();
  std::optional<Mapping> mapping;
  std::string why_in_memory;
  Header* header = nullptr;
  Peer* peers = nullptr;
  Entry* entries = nullptr;
  std::vector<int> slot_of_peer;
  uint64_t sequence = 0;
  std::mutex mutex;
  std::condition_variable wake;
  std::thread heart;
};

uint64_t Recorder::new_group() {
  std::random_device device;
  return std::uniform_int_distribution<uint64_t>()(device);
}

Recorder::Recorder(const RecorderOptions& options) : state_(std::make_unique<State>(options)) {}

Recorder::~Recorder() {
  // A forked child has neither the thread nor the right to close its parent's record.
  if (getpid() != state_->header->process.pid) {
    std::ignore = state_.release();
    return;
  }
  {
    const std::scoped_lock lock(state_->mutex);
    state_->header->heartbeat = state_->now();
    publish(state_->header->closed, 1U);
  }
  state_->wake.notify_one();
  state_->heart.join();
}

Recorder::Ticket Recorder::enter(const Signature& signature) {
  State& state = *state_;
  if (signature.peer != kNobody) state.require_peer(signature.peer);
  const std::scoped_lock lock(state.mutex);
  const Ticket ticket = state.header->entries;
  const int64_t now = state.now();
  Entry& entry = state.entries[ticket % kEntrySlots];
  publish(entry.number, uint64_t{0});
  std::atomic_thread_fence(std::memory_order_release);
  entry = {.sequence = signature.peer == kNobody ? state.sequence++ : state.sequence,
           .call = {.operation = Name<24>::of(signature.operation),
                    .codec = Name<16>::of(signature.codec),
                    .dtype = Name<12>::of(signature.dtype),
                    .argument = signature.argument,
                    .count = signature.count},
           .peer = signature.peer,
           .entered = now,
           .last_event = now};
  publish(entry.number, ticket + 1);
  publish(state.header->entries, ticket + 1);
  return ticket;
}

void Recorder::post(int peer, int64_t send_bytes, int64_t receive_bytes) {
  const std::scoped_lock lock(state_->mutex);
  if (Peer* counts = state_->peer(peer)) {
    counts->to_send += send_bytes > 0 ? 1 : 0;
    counts->to_receive += receive_bytes > 0 ? 1 : 0;
  }
}

void Recorder::await(Ticket ticket, int peer) {
  state_->require_peer(peer);
  const std::scoped_lock lock(state_->mutex);
  if (Entry* entry = state_->open_entry(ticket)) {
    entry->awaited = peer;
    entry->last_event = state_->now();
  }
}

void Recorder::progress(Ticket ticket, int peer, int64_t sent_bytes, int64_t received_bytes) {
  const std::scoped_lock lock(state_->mutex);
  if (Peer* counts = state_->peer(peer)) {
    counts->sent += sent_bytes > 0 ? 1 : 0;
    counts->received += received_bytes > 0 ? 1 : 0;
  }
  if (Entry* entry = state_->open_entry(ticket)) {
    const int64_t now = state_->now();
    charge(*entry, peer, now - entry->last_event);
    entry->last_event = now;
    entry->awaited = kNobody;
    entry->sent += sent_bytes;
    entry->received += received_bytes;
  }
}

void Recorder::complete(Ticket ticket) {
  const std::scoped_lock lock(state_->mutex);
  if (Entry* entry = state_->open_entry(ticket)) {
    entry->last_event = state_->now();
    publish(entry->outcome, Outcome::kComplete);
  }
}

void Recorder::fail(Ticket ticket) {
  const std::scoped_lock lock(state_->mutex);
  if (Entry* entry = state_->open_entry(ticket)) {
    entry->failed = state_->header->heartbeat = state_->now();
    publish(entry->outcome, Outcome::kFailed);
  }
}

std::string Recorder::explain() const {
  if (folder().empty()) return "no diagnosis: " + state_->why_in_memory;
  const Header& header = *state_->header;
  const std::string root = folder().parent_path();
  state_->mapping->share();
  if (header.ranks > kMostReaders && header.rank > 1) {
    return fmt::format("see the error of the group's first ranks, or `tare diagnose {}`", root);
  }
  // Lets ranks that are about to fail too say so, and a killed one finish dying.
  std::this_thread::sleep_for(std::chrono::nanoseconds(2 * kHeartbeat));
  try {
    const Diagnosis found =
        diagnose(read_job(root, header.group), DiagnosisOptions().patience_seconds);
    return fmt::format("diagnosis: {} ({}); see `tare diagnose {}`", found.summary,
                       fmt::join(found.evidence, "; "), root);
  } catch (const std::exception& error) {
    return fmt::format("no diagnosis: {}", error.what());
  }
}

std::filesystem::path Recorder::folder() const { return state_->mapping->folder(); }

}  // namespace tare
