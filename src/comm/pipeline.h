// One movement of data between ranks, cut into slices: while some travel, others are coded.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "comm/wire.h"

namespace tare::comm {

/// Values that are encoded once, and sent to each of some ranks other than this one.
struct Outflow {
  Values values;
  float* residual = nullptr;
  std::vector<int> peers;
};

/// Values from a rank, and where they go. Terms of a sum need only a type and a count.
struct Inflow {
  int peer = 0;
  Values values;
};

struct Stage {
  Codec* codec = nullptr;
  std::vector<Outflow> outflows;
  std::vector<Inflow> inflows;
  /// What this rank's inflow from itself is. Without it, that is the first outflow as the other
  /// ranks decode it, so that all have the same bits.
  std::optional<Values> own;
  /// If given, it becomes `scale` times the inflows' sum, taken in their order.
  std::optional<Values> sum;
  float scale = 1;
};

/// In host memory, values that are neither coded nor added travel in slices of this size, since
/// there is no work for the transfer to overlap.
constexpr int64_t kBareSliceBytes = 32 << 20;

/// Values without a codec travel bare, from and to their own memory. So do frames of a fixed size.
/// Those that vary follow 16 bytes that begin with their length, which is -1 if the slice did not
/// fit: it then comes bare in a second round, which follows the slices that are already under way.
class Pipeline {
 public:
  Pipeline(Wire& wire, dev::Device& device, int64_t slice_values)
      : wire_(wire), device_(device), coded_slice_values_(slice_values) {}

  void run(const Stage& stage);

  /// Of frames sent or received, since it was last set to zero.
  int overflows = 0;

 private:
  struct Frame {
    std::byte* data = nullptr;
    int64_t room = 0;
    int64_t length = 0;  ///< Of the codec's part. Negative: the values lie bare in their target.
  };

  /// A slice under way.
  struct Slot {
    Workspace memory;
    std::vector<Frame> outgoing;
    std::vector<Frame> incoming;
    Round round;
  };

  [[nodiscard]] Values slice_of(const Values& values, int64_t slice) const;
  [[nodiscard]] int64_t room_for(const Values& values) const;
  void start(Slot& slot, int64_t slice);
  void encode(Values values, float* residual, Frame& frame);
  void read_lengths(Slot& slot);
  void finish(Slot& slot, int64_t slice);
  void decode(const Frame& frame, const Values& to);

  Wire& wire_;
  dev::Device& device_;
  int64_t coded_slice_values_;
  int64_t slice_values_ = 0;  // Of this stage.
  const Stage* stage_ = nullptr;
  Codec* codec_ = nullptr;
  int64_t prefix_ = 0;
  std::array<Slot, 3> slots_;
  Round second_round_;
  Workspace lengths_{true};
  Workspace floats_;
  Workspace decoded_;
  std::vector<Values> targets_;
};

}  // namespace tare::comm
