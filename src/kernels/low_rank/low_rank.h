// The low-rank updates of one matrix, of which each row of a batch takes one adapter's or none.
#pragma once

#include <span>
#include <vector>

#include "core/tensor_source.h"
#include "core/view.h"
#include "device/kernel.h"

namespace tare {

/// A LowRankUpdate on a device. Zeros pad its factors to whole blocks, which lie in the order in
/// which a CPU reads them.
struct PackedUpdate {
  static constexpr int kBlock = 16;  ///< Columns of `down`, or rows of `up`.
  static constexpr int kRanks = 4;   ///< Rows of `down` in a block.

  const void* down;
  const void* up;
  DType dtype;  ///< BF16 or F32.
  int rank;     ///< A multiple of kRanks.
  int columns;  ///< A multiple of kBlock.
  int rows;
  int first;
  int step;
  int inner;  ///< Where x * down^T lies in a row of LowRankCall::inner.
  float scale;

  [[nodiscard]] TARE_HOST_DEVICE int64_t down_index(int k, int column) const {
    return int64_t{k / kRanks} * kRanks * columns +
           (column / kBlock * kRanks + k % kRanks) * kBlock + column % kBlock;
  }
  [[nodiscard]] TARE_HOST_DEVICE int64_t up_index(int row, int k) const {
    return (int64_t{row / kBlock} * rank + k) * kBlock + row % kBlock;
  }
};

/// Each row of `out` becomes the product of that row of x and its adapter's updates.
struct LowRankCall {
  Rows x;                   ///< As for the matmul.
  const int32_t* adapters;  ///< One for each row. A negative one is none.
  Rows inner;               ///< Scratch.
  Rows out;
  const PackedUpdate* updates = nullptr;
  const int32_t* starts = nullptr;  ///< Adapter a has the updates from starts[a] to starts[a + 1].
  int adapter_count = 0;

  struct Updates {
    const PackedUpdate* first;
    const PackedUpdate* last;

    [[nodiscard]] TARE_HOST_DEVICE const PackedUpdate* begin() const { return first; }
    [[nodiscard]] TARE_HOST_DEVICE const PackedUpdate* end() const { return last; }
  };

  [[nodiscard]] TARE_HOST_DEVICE Updates updates_of(int row) const {
    const int adapter = adapters[row];
    if (adapter < 0 || adapter >= adapter_count) return {};
    return {updates + starts[adapter], updates + starts[adapter + 1]};
  }
};

TARE_KERNEL(void, low_rank, const LowRankCall& call);

/// The most that the ranks of one adapter's updates add up to, with their padding.
int inner_width(std::span<const LowRankUpdate> updates);

/// It must not outlive its device.
class PackedUpdates {
 public:
  PackedUpdates(dev::Device& device, std::vector<LowRankUpdate> updates);

  [[nodiscard]] int64_t bytes() const { return memory_.bytes(); }
  /// The addend of the matmul of x, which has `width` products. It lies in `scratch`, which has
  /// round_up(width + inner_width, kRowAlignment) floats for each row.
  [[nodiscard]] Rows multiply(const Rows& x, const int32_t* adapters, int width,
                              float* scratch) const;

 private:
  dev::Device* device_;
  Buffer memory_;
  const PackedUpdate* updates_ = nullptr;
  const int32_t* starts_ = nullptr;
  int adapter_count_ = 0;
  int inner_width_;
};

}  // namespace tare
