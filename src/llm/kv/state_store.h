// The memory of a graph's recurrent layers. A slot holds one sequence's state in all of them.
#pragma once

#include <vector>

#include "llm/ops/token_ops.h"

namespace tare {

/// What a segment does with its sequence's recurrent state. A state needs no clearing: a segment at
/// position zero reads none.
struct StateUse {
  int slot = -1;    ///< If negative, the slot whose number is the segment's own in its step.
  int source = -1;  ///< If set, the state comes from this slot, which stays as it is.
  /// So many tokens before the segment were tentative when the slot was last used.
  int behind = 0;
  /// So many tokens before the segment's end may yet be taken back: at most kMaxTentative.
  int tentative = 0;
  int snapshot = -1;     ///< If set, this slot gets the state of the first `snapshot_at` tokens,
  int snapshot_at = -1;  ///< of which the last is in the segment.
};

class StateStore {
 public:
  explicit StateStore(const std::vector<Node>& nodes) {
    for (const Node& node : nodes) {
      const auto* delta = node.op.as<op::Delta>();
      if (delta == nullptr) continue;
      shapes_.push_back(delta->shape);
      offsets_.push_back(slot_bytes_);
      slot_bytes_ += delta->shape.state_bytes();
      step_bytes_ += delta->shape.matrix_bytes();
    }
  }

  [[nodiscard]] const std::vector<DeltaShape>& shapes() const { return shapes_; }
  /// Zero if no layer is recurrent.
  [[nodiscard]] int64_t slot_bytes() const { return slot_bytes_; }
  /// How many of those a step reads.
  [[nodiscard]] int64_t step_bytes() const { return step_bytes_; }
  /// On the CPU, a slot's memory is committed when it is first used.
  void reserve(dev::Device& device, int slots) {
    if (slot_bytes_ > 0) memory_ = device.allocate(slots * slot_bytes_);
  }

  /// A layer's part of slot 0.
  [[nodiscard]] float* states(int layer) const { return memory_.as<float>() + offsets_[layer] / 4; }
  [[nodiscard]] std::byte* slot(int index) const { return memory_.as() + index * slot_bytes_; }

 private:
  std::vector<DeltaShape> shapes_;
  std::vector<int64_t> offsets_;
  int64_t slot_bytes_ = 0;
  int64_t step_bytes_ = 0;
  Buffer memory_;
};

}  // namespace tare
