// A vision tower on a device.
#pragma once

#include <vector>

#include "compiler/executable.h"
#include "llm/kv/kv_store.h"
#include "llm/models/vision.h"

namespace tare {

/// One thread at a time may use it. Each image is a batch of its own, so its features depend on
/// nothing else.
class Tower {
 public:
  /// Packs the weights, or throws if they do not fit. `device` and `vision` must outlive it.
  Tower(dev::Device& device, const Vision& vision, Weights weights);

  /// [token][Vision::parts][hidden], for an image of a size that the model takes.
  std::vector<float> encode(const Image& image);

 private:
  Tower(dev::Device& device, const Vision& vision, const Graph& graph, Weights weights);

  // The values of the graph's inputs.
  [[nodiscard]] std::vector<float> pixels_of(const Image& image,
                                             std::span<const Patch> patches) const;
  [[nodiscard]] std::vector<float> positions_of(std::span<const Patch> patches) const;
  [[nodiscard]] std::vector<float> angles_of(std::span<const Patch> patches) const;

  dev::Device& device_;
  const Vision& vision_;
  KvStore kv_;
  Executable executable_;
  std::vector<float> position_table_;
  int capacity_ = 0;  ///< In patches.
};

}  // namespace tare
