// What each way of doing an operation costs on these links and processors. No formula knows an
// engine's algorithms or a codec of the user's, so the costs are a table of measured times, with a
// row for each kind of operation and power of two in size, filled in as they first come.
// A row is measured again once it has been used for long enough to repay that, so that neither a
// disturbance nor a link that changes fixes a poor choice.
#pragma once

#include <map>
#include <span>

#include "comm/algorithms.h"

namespace tare::comm {

/// Made-up values that look like gradients, in the memory of the kernels' device.
void fill_with_sample(dev::Device& device, const Values& values, uint64_t seed);

class CostModel {
 public:
  /// What tells rows apart. All ranks of an operation give the same, but for their roles in a send.
  struct Kind {
    Operation operation;
    DType dtype;
    bool is_uneven;
    int size_class;
    int peer;  ///< Of a send or a receive.
    const Codec* codec;
    uint32_t choices;  ///< A bit for each algorithm among the plans, with and without the codec.

    auto operator<=>(const Kind&) const = default;
  };

  struct Row {
    Plan fastest;
    int patience = 0;  ///< Calls take this many times as long as measuring did, before it recurs.
    double values_left = 0;   ///< Until then. Ranks that have disagreed may count differently.
    bool is_doubted = false;  ///< All ranks have heard that it is time.
  };

  CostModel(Wire& wire, dev::Device& device, Algorithms& algorithms);

  /// `count` is that of the larger tensor.
  [[nodiscard]] Kind kind_of(const Call& call, int64_t count, std::span<const Plan> plans) const;

  /// Null if it has yet to be measured.
  Row* find(const Kind& kind);

  /// Times the plans on made-up values. All of `ranks` must be known to be here; they keep the
  /// slowest one's times, and so choose alike. Of plans that take about as long, the first wins.
  const Plan& measure(const Kind& kind, const Call& call, const Header& header, int64_t count,
                      std::span<const Plan> given, std::span<const int> ranks);

 private:
  [[nodiscard]] std::vector<Plan> with_other_envelopes(std::span<const Plan> plans,
                                                       int64_t bytes) const;

  Wire& wire_;
  dev::Device& device_;
  Algorithms& algorithms_;
  int64_t largest_trial_;  // In bytes. Beyond it, time grows in proportion.
  Workspace inputs_;
  Workspace outputs_;
  std::map<Kind, Row> rows_;
};

}  // namespace tare::comm
