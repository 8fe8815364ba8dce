#include "comm/wire.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/error.h"

namespace tare::comm {
namespace {

constexpr int kAllPeers = -1;
constexpr int kNoSender = -1;
constexpr int kAgreementsToStand = 4;

std::span<const Message> with_peer(std::span<const Message> messages, int peer) {
  if (peer == kAllPeers) return messages;
  const auto found = std::ranges::find(messages, peer, &Message::peer);
  return {found, found == messages.end() ? 0U : 1U};
}

int64_t padded_bytes(std::span<const Message> messages) {
  int64_t bytes = 0;
  for (const Message& message : messages) bytes += round_up(message.bytes, 64);
  return bytes;
}

}  // namespace

Wire::Wire(std::shared_ptr<Transport> transport, dev::Device& device, Seconds timeout)
    : transport_(std::move(transport)),
      traits_(transport_->traits()),
      device_(device),
      tensors_on_host_(!device.is_gpu()),
      timeout_(timeout),
      agreements_(traits_.size) {}

void Wire::enter(Recorder::Ticket ticket, CUstream_st* stream) {
  ticket_ = ticket;
  stream_ = stream;
  device_.borrow({.stream = stream});
}

void Wire::begin(const Header& header, std::span<const int> ranks) {
  header_ = header;
  ranks_ = ranks;
  is_open_ = is_one_round_ = false;
  carried_.clear();
  bytes_sent = 0;
}

/// Which end of the link to a peer may repeat its call without waiting for the other.
int Wire::standing_sender(int peer) const {
  const auto& [terms, count] = agreements_[peer];
  const bool is_one_way =
      terms.operation == Operation::kSend || terms.operation == Operation::kBroadcast;
  const bool stands = is_one_way && count == kAgreementsToStand && traits_.short_messages &&
                      tensors_on_host_ && (terms.root == peer || terms.root == rank());
  return stands ? terms.root : kNoSender;
}

/// Adds the header for a peer to `round`, with whatever of `first` may go along.
void Wire::address(int peer, std::byte* envelope, Round* first, Round& round) {
  Header header = header_;
  if (first != nullptr && traits_.short_messages) {
    const auto message = std::ranges::find(first->sends, peer, &Message::peer);
    if (message != first->sends.end() && message->bytes <= most_carried_) {
      header.carried = static_cast<int32_t>(message->bytes);
      device_.copy(envelope + sizeof header, message->data, message->bytes);
      first->sends.erase(message);
    } else if (message != first->sends.end() && tensors_on_host_) {
      header.following = static_cast<int32_t>(message->bytes);
      early_.sends.push_back(*message);
      first->sends.erase(message);
    }
  }
  std::memcpy(envelope, &header, sizeof header);
  round.sends.push_back({peer, envelope, int64_t{sizeof header} + header.carried});
}

/// Waits for a round of envelopes, and reads them.
void Wire::hear(Round& round) {
  wait(round, true);
  for (const Message& message : round.receives) {
    Header& header = headers_[std::ranges::lower_bound(ranks_, message.peer) - ranks_.begin()];
    std::memcpy(&header, message.data, sizeof header);
    if (header.carried > 0) {
      auto* data = static_cast<std::byte*>(message.data) + sizeof header;
      carried_.push_back({message.peer, data, header.carried});
    }
  }
}

/// Sorts the envelopes into rounds, by whose header each must wait for.
void Wire::address_all(Round* first) {
  const int64_t most = tensors_on_host_ ? kMostCarried : kUsuallyCarried;
  const int64_t room = sizeof(Header) + (traits_.short_messages ? most : 0);
  std::byte* envelope = envelopes_.reserve(device_, 2 * room * std::ssize(ranks_));
  for (Round* round : {&from_root_, &control_, &from_senders_, &held_, &early_}) round->clear();
  for (const int peer : ranks_) {
    if (peer == rank()) continue;
    const bool listens = standing_sender(peer) == peer;
    address(peer, envelope, first, listens ? held_ : control_);
    const bool is_root = agreements_[peer].terms.operation == Operation::kBroadcast;
    Round& round = !listens ? control_ : is_root ? from_root_ : from_senders_;
    if (!header_.is_one_way) round.receives.push_back({peer, envelope + room, room});
    envelope += 2 * room;
  }
  if (traits_.short_messages) device_.synchronize();  // For what the envelopes carry.
}

void Wire::open(Round* first) {
  if (std::exchange(is_open_, true)) return;
  headers_.assign(ranks_.size(), header_);
  const auto repeats_to = [&](int peer) {
    return peer == rank() ||
           (standing_sender(peer) == rank() && agreements_[peer].terms == header_.terms);
  };
  header_.is_one_way = is_one_round_ && !header_.doubts && std::ranges::all_of(ranks_, repeats_to);
  address_all(first);
  // If a broadcast is repeated, its other receivers will neither send a header nor take one.
  post(from_root_, true);
  hear(from_root_);
  if (heard_repeat()) {
    for (Round* round : {&control_, &from_senders_}) round->clear();
  }
  post(control_, true);
  post(from_senders_, true);
  hear(from_senders_);
  if (heard_repeat()) {
    for (Round* round : {&held_, &early_}) round->clear();
  }
  post(held_, true);
  post(early_, true);
  hear(control_);
  hear(held_);
  try {
    require_agreement(headers_, ranks_);
  } catch (const Disagreement&) {
    discard_early_messages();
    throw;
  }
  note_agreement();
}

bool Wire::heard_repeat() const { return std::ranges::any_of(headers_, &Header::is_one_way); }

bool Wire::is_doubted() const {
  return !heard_repeat() && std::ranges::any_of(headers_, &Header::doubts);
}

void Wire::note_agreement() {
  for (const int peer : ranks_) {
    if (peer == rank()) continue;
    auto& [terms, count] = agreements_[peer];
    count = terms == header_.terms ? std::min(count + 1, kAgreementsToStand) : 1;
    terms = header_.terms;
  }
}

void Wire::discard_early_messages() {
  int64_t bytes = 0;
  for (const Header& header : headers_) bytes += header.following;
  std::byte* sink = envelopes_.reserve(device_, bytes);
  control_.clear();
  for (size_t i = 0; i < ranks_.size(); ++i) {
    if (headers_[i].following == 0) continue;
    control_.receives.push_back({ranks_[i], sink, headers_[i].following});
    sink += headers_[i].following;
  }
  post(control_, true);
  wait(control_, true);
  wait(early_, true);
}

void Wire::start(Round& round) {
  open(&round);
  std::erase_if(carried_, [&](const Message& carried) {
    const auto wanted = std::ranges::find(round.receives, carried.peer, &Message::peer);
    if (wanted == round.receives.end()) return false;
    if (carried.bytes > wanted->bytes) {
      fail(ErrorKind::kSystem, "rank {} sent {} bytes where {} fit", carried.peer, carried.bytes,
           wanted->bytes);
    }
    device_.copy(wanted->data, carried.data, carried.bytes);
    round.receives.erase(wanted);
    return true;
  });
  post(round, tensors_on_host_);
}

void Wire::finish(Round& round) {
  wait(round, tensors_on_host_);
  wait(early_, true);
}

void Wire::abandon(Round& round) {
  for (Round* open : {&round, &from_root_, &control_, &from_senders_, &held_, &early_})
    open->legs_.clear();
}

void Wire::run_native(const Collective& collective) {
  open();
  wait(*transport_->start_native(collective, stream_), kAllPeers);
}

void Wire::share(std::span<const std::byte> own, std::span<std::byte> all,
                 std::span<const int> ranks) {
  // Through memory that outlives a transfer which never ends.
  const int64_t bytes = std::ssize(own);
  std::byte* copies = envelopes_.reserve(device_, std::ssize(all));
  std::byte* source = copies + (std::ranges::find(ranks, rank()) - ranks.begin()) * bytes;
  std::ranges::copy(own, source);
  control_.clear();
  for (size_t i = 0; i < ranks.size(); ++i) {
    if (ranks[i] == rank()) continue;
    control_.sends.push_back({ranks[i], source, bytes});
    control_.receives.push_back({ranks[i], copies + i * bytes, bytes});
  }
  post(control_, true);
  wait(control_, true);
  std::copy_n(copies, all.size(), all.begin());
}

void Wire::post(Round& round, bool on_host) {
  if (round.sends.empty() && round.receives.empty()) return;
  const bool transport_on_host = traits_.device == Device::kCpu;
  std::span<const Message> receives = round.receives;
  if (on_host != transport_on_host) {
    Workspace& copies = transport_on_host ? round.host_copies_ : round.device_copies_;
    // The stream orders these copies behind the last round's.
    std::byte* copy = copies.reserve(device_, padded_bytes(round.sends) + padded_bytes(receives));
    for (Message& message : round.sends) {
      device_.copy(copy, std::exchange(message.data, copy), message.bytes);
      copy += round_up(message.bytes, 64);
    }
    receives = round.landings_ = round.receives;
    for (Message& message : round.landings_) {
      message.data = std::exchange(copy, copy + round_up(message.bytes, 64));
    }
    if (transport_on_host) device_.synchronize();  // One on a GPU follows the stream.
  }
  for (const Message& message : round.sends) bytes_sent += message.bytes;
  if (recorder_ != nullptr) {
    for (const Message& message : round.sends) recorder_->post(message.peer, message.bytes, 0);
    for (const Message& message : receives) recorder_->post(message.peer, 0, message.bytes);
  }
  const auto start_leg = [&](int peer) {
    round.legs_.push_back({peer, transport_->start(with_peer(round.sends, peer),
                                                   with_peer(receives, peer), stream_)});
  };
  // A transfer for each peer shows which one is late. A GPU's would run one after another.
  if (!transport_on_host) return start_leg(kAllPeers);
  for (const Message& message : round.sends) start_leg(message.peer);
  for (const Message& message : receives) {
    if (with_peer(round.sends, message.peer).empty()) start_leg(message.peer);
  }
  // A rank's own delays count against the peer that it waits for first, so no two share that peer.
  std::ranges::sort(round.legs_, {}, [&](const Round::Leg& leg) {
    return (leg.peer - rank() + traits_.size) % traits_.size;
  });
}

void Wire::wait(Round& round, bool on_host) {
  for (const Round::Leg& leg : round.legs_) {
    wait(*leg.transfer, leg.peer);
    if (recorder_ == nullptr) continue;
    const auto bytes_with = [](std::span<const Message> messages, int peer) {
      const auto found = with_peer(messages, peer);
      return found.empty() ? 0 : found[0].bytes;
    };
    for (const int peer : leg.peer == kAllPeers ? ranks_ : std::span(&leg.peer, 1)) {
      const int64_t sent = bytes_with(round.sends, peer);
      const int64_t received = bytes_with(round.receives, peer);
      if (sent + received > 0) recorder_->progress(ticket_, peer, sent, received);
    }
  }
  round.legs_.clear();
  for (size_t i = 0; i < round.landings_.size(); ++i) {
    device_.copy(round.receives[i].data, round.landings_[i].data, round.landings_[i].bytes);
  }
  if (on_host && !round.landings_.empty()) device_.synchronize();
  round.landings_.clear();
}

void Wire::wait(Transfer& transfer, int peer) {
  if (recorder_ != nullptr && peer != kAllPeers) recorder_->await(ticket_, peer);
  const std::vector<int> late = transfer.wait(timeout_);
  if (late.empty()) return;
  abandon(control_);
  fail(ErrorKind::kSystem, "rank {} lost touch with rank {} over {} (the timeout is {:g} s)",
       rank(), fmt::join(late, " or "), traits_.name, timeout_.count());
}

}  // namespace tare::comm
