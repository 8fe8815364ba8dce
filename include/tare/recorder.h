// A rank's account of its communication, kept where it outlives the process.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "tare/error.h"

namespace tare {

struct RecorderOptions {
  /// The same on all ranks of the group, and on no other group of any job: let one rank draw it
  /// with Recorder::new_group and send it to the rest.
  std::uint64_t group = 0;
  int rank = 0;
  int ranks = 1;
  /// This process's rank in the whole job. By default its launcher's variable, or else `rank`.
  int job_rank = -1;
  /// By default $TARE_RECORD_DIR, or else a private folder among the temporary files.
  std::filesystem::path folder;
};

/// What the ranks of an operation must agree on. Long names are cut short.
struct Signature {
  std::string_view operation;  // "all_reduce"
  std::int64_t count = 0;      // elements; 0 where they may differ between ranks
  std::string_view dtype;
  std::string_view codec;
  /// Whatever else must agree, such as the root or the reduction.
  int argument = 0;
  /// The other end of a send or a receive, which is not one of the group's numbered operations.
  int peer = -1;
};

/// Keeps a rank's latest operations in a mapped file of fixed size, which others can read even if
/// this process is killed or frozen. If the default folder is unusable, it keeps them in memory.
/// Any thread may call any method, and several operations may be open at once.
class TARE_API Recorder {
 public:
  /// Names an operation that has been entered.
  using Ticket = std::uint64_t;

  static std::uint64_t new_group();

  explicit Recorder(const RecorderOptions& options);
  ~Recorder();

  /// Call it before any message of the operation, a check of signatures included.
  Ticket enter(const Signature& signature);
  /// A message to `peer`, one from it, or both have been handed to the transport. 0 bytes: none.
  void post(int peer, std::int64_t send_bytes, std::int64_t receive_bytes);
  /// The operation is about to block on `peer`. A transport that polls all its transfers skips it.
  void await(Ticket ticket, int peer);
  /// Those have finished. The time since the operation's last event is charged to `peer`, so
  /// report each one as soon as it is known.
  void progress(Ticket ticket, int peer, std::int64_t sent_bytes, std::int64_t received_bytes);
  void complete(Ticket ticket);
  /// The operation timed out, or ended in an error.
  void fail(Ticket ticket);

  /// One line for an error message, after `fail`: the rank at fault, the class and the evidence,
  /// from the records of all ranks that this machine can see. It may take a second, and never
  /// throws.
  [[nodiscard]] std::string explain() const;
  /// What to give `tare diagnose`. Empty if the record is only in memory.
  [[nodiscard]] std::filesystem::path folder() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tare
