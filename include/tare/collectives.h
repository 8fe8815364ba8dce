// Collective operations on compressed tensors, over any transport.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tare/codec.h"
#include "tare/transport.h"

namespace tare::comm {

enum class Recipe : std::uint8_t {
  kAuto,      ///< The fastest, as measured from time to time on operations of this kind and size.
  kOneShot,   ///< Every value goes straight to each rank that needs it.
  kTwoShot,   ///< All-reduce and broadcast: each rank gets a share, and passes that to all.
  kTwoLevel,  ///< Reductions and all-gather: only one copy a node crosses to another node.
  kNative,    ///< The engine's own algorithm, with no codec.
};

/// "auto", "one-shot", "two-shot", "two-level" or "native".
TARE_API std::string_view name_of(Recipe recipe);

struct CommunicatorOptions {
  /// Where tensors lie. kAuto: where the transport's messages do. A GPU must be the current one.
  Device device = Device::kAuto;
  /// How long to wait for any one message. After a timeout every later call fails at once.
  Seconds timeout = std::chrono::minutes(10);
  /// Tells this group from others in records and messages.
  std::string name = "world";
  /// Ranks that give the same are joined by fast links. Empty: the host's name.
  std::string node;
  /// Sums have the same bits in every run. Exact ones add in the order of the ranks, whichever
  /// recipe measured fastest, and a lossy codec's recipe follows from the size and the nodes. False
  /// lets native and two-level sums over three ranks or more compete too, which may be faster.
  bool ordered_sums = true;
  /// Values in a slice, the unit in which coding overlaps transfer: a multiple of 256. Zero suits
  /// the device.
  std::int64_t slice_values = 0;
  /// Codecs of one's own, for tensors on `device`.
  std::vector<std::shared_ptr<Codec>> codecs;
};

/// All ranks must give the same codec, recipe and scale.
struct CallOptions {
  /// "auto" (lossless or none, whichever is faster), "none", or the name of a codec.
  std::string_view codec = "auto";
  Recipe recipe = Recipe::kAuto;
  /// Multiplies sums while they are F32: 1 / size() gives the mean.
  float scale = 1;
  /// Error feedback, if not null: one F32 for each value of the input, zero at first. What a lossy
  /// codec drops is kept here, and added to the next call's input. It always stays finite.
  float* residual = nullptr;
  /// On a GPU, the stream that orders the input and the output.
  CUstream_st* stream = nullptr;
};

/// What an operation did on this rank.
struct Outcome {
  std::string codec;
  Recipe recipe = Recipe::kAuto;
  std::int64_t bytes_sent = 0;  ///< Headers included. For kNative, what a ring would send.
  int overflows = 0;            ///< Frames, sent or received, that needed a second round.
};

/// Sums are made in F32, and where ranks get the same values they get the same bits, with a lossy
/// codec too. Reductions take F32, BF16 and F16; the others also move any type of whole bytes,
/// though not through a lossy codec.
///
/// One thread at a time calls a communicator, and a call returns when its transfers are done. If
/// ranks disagree on an operation, each throws an Error before it has written any output, and the
/// communicator stays usable. Only the receivers throw if the sender repeats a send or a broadcast
/// that has been agreed four times in a row, since it need not wait for them then.
class TARE_API Communicator {
 public:
  using Counts = std::span<const std::int64_t>;

  /// All ranks construct theirs together.
  explicit Communicator(std::shared_ptr<Transport> transport, CommunicatorOptions options = {});
  ~Communicator();

  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;
  [[nodiscard]] Device device() const;

  /// In place.
  Outcome all_reduce(const Values& values, const CallOptions& options = {});

  /// `in` is the ranks' shares one after another: of `counts` values if given, and otherwise equal.
  /// `out` becomes the sum of this rank's, and may be that very share of `in`.
  Outcome reduce_scatter(const Values& in, const Values& out, const CallOptions& options = {},
                         Counts counts = {});

  /// The reverse: `out` becomes every rank's `in`, which may be its own share of `out`.
  Outcome all_gather(const Values& in, const Values& out, const CallOptions& options = {},
                     Counts counts = {});

  /// Share r of `in` goes to rank r, and share r of `out` comes from it. Shares are equal unless
  /// both lists of counts are given. A rank's share for itself is copied exactly.
  Outcome all_to_all(const Values& in, const Values& out, const CallOptions& options = {},
                     Counts send_counts = {}, Counts receive_counts = {});

  /// With a lossy codec, the root's values too become what the others get.
  Outcome broadcast(const Values& values, int root, const CallOptions& options = {});

  /// The remaining ranks take no part.
  Outcome send(const Values& values, int peer, const CallOptions& options = {});
  Outcome receive(const Values& values, int peer, const CallOptions& options = {});

  /// Returns once every rank has called it.
  void barrier();

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace tare::comm
