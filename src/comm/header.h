// The first thing that each rank of an operation sends to every other. Its size is fixed, so ranks
// learn of a disagreement before any of them expects a message that another will not send.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "tare/collectives.h"

namespace tare::comm {

/// Covers headers, the order of messages, and the built-in codecs' frames.
constexpr uint32_t kWireVersion = 2;

/// A first message may be copied in behind its header, which costs less than a message of its own
/// up to a size that depends on the engine. These are the usual limit, and the highest.
constexpr int64_t kUsuallyCarried = 16 << 10;
constexpr int64_t kMostCarried = 128 << 10;

struct Header {
  /// What must be equal on all ranks.
  struct Terms {
    Operation operation = Operation::kBarrier;  ///< A receive calls itself a send.
    DType dtype = DType::kU8;
    Recipe recipe = Recipe::kAuto;
    bool is_uneven = false;
    int32_t root = 0;   ///< Or the sender.
    int64_t count = 0;  ///< Of the larger tensor. Zero in an uneven all-to-all.
    uint32_t shares_hash = 0;
    float scale = 1;
    std::array<char, 24> codec{};

    bool operator==(const Terms&) const = default;
  };

  Terms terms;
  /// In an uneven all-to-all: a hash of each count sent, less one of each count expected. The
  /// ranks' balances add up to zero if they all match.
  uint32_t balance = 0;
  int16_t refusing = 0;     ///< Whether this rank's own arguments are wrong.
  bool is_one_way = false;  ///< Whether a sender repeats an agreed call, and so expects no header.
  bool doubts = false;      ///< Whether this rank finds it time to measure the algorithms again.
  int64_t load = 0;         ///< In an uneven all-to-all: the values that this rank sends.
  /// Where messages may be short, the first one does not wait for the others' headers. These are
  /// its bytes, if it is part of the header's own message, and if it is the next one.
  int32_t carried = 0;
  int32_t following = 0;
};

/// Ranks that disagree. No message is left under way, so they may go on.
class Disagreement : public Error {
 public:
  using Error::Error;
};

/// Throws the same Disagreement on every rank, unless the headers, one for each of `ranks`, fit.
void require_agreement(std::span<const Header> headers, std::span<const int> ranks);

}  // namespace tare::comm
