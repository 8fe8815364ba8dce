// Ranks that are threads of one process. A message is copied once, by whichever side comes second.
#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <mutex>

#include "core/error.h"
#include "tare/transport.h"

namespace tare::comm {
namespace {

/// A message that waits for its other side, and the list of open peers that it is on.
struct Waiting {
  Message message;
  std::vector<int>* open;
};

/// What goes from one rank to another. One of the queues is always empty.
struct Link {
  std::deque<Waiting> sends;
  std::deque<Waiting> receives;
};

struct Hub {
  explicit Hub(int ranks) : size(ranks), links(static_cast<size_t>(ranks) * ranks) {}

  Link& link(int from, int to) { return links.at(static_cast<size_t>(from) * size + to); }

  void deliver(Link& link) {
    if (link.sends.empty() || link.receives.empty()) return;
    const Message& sent = link.sends.front().message;
    const Message& room = link.receives.front().message;
    if (sent.bytes > room.bytes)
      fail("a message of {} bytes met room for {}", sent.bytes, room.bytes);
    std::memcpy(room.data, sent.data, sent.bytes);
    for (std::deque<Waiting>* queue : {&link.sends, &link.receives}) {
      const auto& [message, open] = queue->front();
      open->erase(std::ranges::find(*open, message.peer));
      queue->pop_front();
    }
    delivered.notify_all();
  }

  int size;
  std::vector<Link> links;
  std::mutex mutex;
  std::condition_variable delivered;
};

class ThreadTransfer final : public Transfer {
 public:
  ThreadTransfer(std::shared_ptr<Hub> hub, int rank) : hub_(std::move(hub)), rank_(rank) {}

  ~ThreadTransfer() override {
    const std::scoped_lock lock(hub_->mutex);
    const auto is_own = [this](const Waiting& waiting) { return waiting.open == &open_; };
    for (const int peer : open_) {
      std::erase_if(hub_->link(rank_, peer).sends, is_own);
      std::erase_if(hub_->link(peer, rank_).receives, is_own);
    }
  }

  void add(const Message& message, bool is_send) {
    const std::scoped_lock lock(hub_->mutex);
    Link& link = is_send ? hub_->link(rank_, message.peer) : hub_->link(message.peer, rank_);
    open_.push_back(message.peer);
    (is_send ? link.sends : link.receives).push_back({message, &open_});
    hub_->deliver(link);
  }

  std::vector<int> wait(Seconds timeout) override {
    std::unique_lock lock(hub_->mutex);
    hub_->delivered.wait_for(lock, timeout, [this] { return open_.empty(); });
    return open_;
  }

 private:
  std::shared_ptr<Hub> hub_;
  int rank_;
  std::vector<int> open_;
};

class ThreadTransport final : public Transport {
 public:
  ThreadTransport(std::shared_ptr<Hub> hub, int rank) : hub_(std::move(hub)), rank_(rank) {}

  [[nodiscard]] Traits traits() const override {
    return {"threads", rank_, hub_->size, Device::kCpu, true};
  }

  std::unique_ptr<Transfer> start(std::span<const Message> sends, std::span<const Message> receives,
                                  CUstream_st* /*stream*/) override {
    auto transfer = std::make_unique<ThreadTransfer>(hub_, rank_);
    for (const Message& message : receives) transfer->add(message, false);
    for (const Message& message : sends) transfer->add(message, true);
    return transfer;
  }

 private:
  std::shared_ptr<Hub> hub_;
  int rank_;
};

}  // namespace

std::vector<std::shared_ptr<Transport>> open_threads(int size) {
  constexpr int kMostRanks = 256;
  if (size < 1 || size > kMostRanks) fail("expected 1 to {} ranks, not {}", kMostRanks, size);
  const auto hub = std::make_shared<Hub>(size);
  std::vector<std::shared_ptr<Transport>> transports;
  transports.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    transports.push_back(std::make_shared<ThreadTransport>(hub, rank));
  }
  return transports;
}

}  // namespace tare::comm
