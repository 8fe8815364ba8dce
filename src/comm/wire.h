// A transport as algorithms see it: every operation opens with headers, messages may lie in either
// memory, waits end at the timeout, and the recorder hears of it all.
//
// Headers travel with the first data, so they cost a round trip only where data go one way. Once a
// send or a broadcast has been agreed a few times in a row, the agreement stands: its receivers
// hold their headers back until they have seen the sender's, and send none if that is a repeat.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "codecs/wire/kernels.h"
#include "comm/header.h"
#include "tare/recorder.h"

namespace tare::comm {

/// At most one message to and one from each peer, under way together.
class Round {
 public:
  std::vector<Message> sends;
  std::vector<Message> receives;

  void clear() {
    sends.clear();
    receives.clear();
  }

 private:
  friend class Wire;

  struct Leg {
    int peer;  ///< Or kAllPeers.
    std::unique_ptr<Transfer> transfer;
  };

  // Stand-ins for the messages, where the transport cannot reach their memory.
  Workspace host_copies_{true};
  Workspace device_copies_;
  std::vector<Message> landings_;
  std::vector<Leg> legs_;
};

class Wire {
 public:
  Wire(std::shared_ptr<Transport> transport, dev::Device& device, Seconds timeout);

  [[nodiscard]] int rank() const { return traits_.rank; }
  [[nodiscard]] const Transport::Traits& traits() const { return traits_; }
  [[nodiscard]] Transport& transport() const { return *transport_; }
  [[nodiscard]] CUstream_st* stream() const { return stream_; }

  /// Records all further operations. The recorder must outlive them.
  void record_with(Recorder& recorder) { recorder_ = &recorder; }
  /// What follows is on this stream, and counts towards this entry of the record.
  void enter(Recorder::Ticket ticket, CUstream_st* stream);

  /// Begins an operation among `ranks`, which rise, and must outlive it. Nothing is sent yet.
  void begin(const Header& header, std::span<const int> ranks);
  /// Says that the first round will be the only one, so that a standing agreement may cover it.
  void expect_one_round() { is_one_round_ = true; }
  /// Sets the longest first message that shares its header's. Only host tensors may exceed the
  /// usual.
  void carry(int64_t most_bytes) { most_carried_ = most_bytes; }
  /// Tells the other ranks, unless the operation is open, that its plan should be measured again.
  void doubt() { header_.doubts = true; }
  /// Whether any rank did. Once the operation is open, all give the same answer.
  [[nodiscard]] bool is_doubted() const;
  /// Exchanges headers, unless that has been done, and throws if the ranks disagree.
  void open() { open(nullptr); }
  /// Every rank's, once the operation is open.
  [[nodiscard]] std::span<const Header> headers() const { return headers_; }

  /// Opens the operation if need be, in which case the sends may go with the headers.
  void start(Round& round);
  void finish(Round& round);
  /// Gives up whatever the round, and the opening, still have under way.
  void abandon(Round& round);
  void run_native(const Collective& collective);

  /// The `own` of each of `ranks`, with no header: all must be known to be here.
  template <class T>
  std::vector<T> share(const T& own, std::span<const int> ranks) {
    std::vector<T> all(ranks.size(), own);
    share(std::as_bytes(std::span(&own, 1)), std::as_writable_bytes(std::span(all)), ranks);
    return all;
  }

  /// Since the operation began.
  int64_t bytes_sent = 0;

 private:
  /// The call that this rank and a peer last agreed on, and how many times in a row.
  struct Agreement {
    Header::Terms terms;
    int count = 0;
  };

  void open(Round* first);
  void address(int peer, std::byte* envelope, Round* first, Round& round);
  void address_all(Round* first);
  void hear(Round& round);
  [[nodiscard]] bool heard_repeat() const;
  [[nodiscard]] int standing_sender(int peer) const;
  void note_agreement();
  void discard_early_messages();
  void share(std::span<const std::byte> own, std::span<std::byte> all, std::span<const int> ranks);
  void post(Round& round, bool on_host);
  void wait(Round& round, bool on_host);
  void wait(Transfer& transfer, int peer);

  std::shared_ptr<Transport> transport_;
  Transport::Traits traits_;
  dev::Device& device_;
  bool tensors_on_host_;
  Seconds timeout_;
  Recorder* recorder_ = nullptr;
  Recorder::Ticket ticket_ = 0;
  CUstream_st* stream_ = nullptr;

  Header header_;
  std::span<const int> ranks_;
  bool is_open_ = false;
  bool is_one_round_ = false;
  int64_t most_carried_ = kUsuallyCarried;
  std::vector<Header> headers_;
  std::vector<Agreement> agreements_;  // For each rank.
  Workspace envelopes_{true};
  std::vector<Message> carried_;  // What came with the headers, and has yet to be asked for.
  Round control_;
  Round from_root_;     // The header of a standing broadcast, which all other headers wait for.
  Round from_senders_;  // Those of standing sends.
  Round held_;          // The answers to either.
  Round early_;         // Sends that set out right behind the headers.
};

}  // namespace tare::comm
