// A sequence's recurrent state between a device's layout and the plain form in which it is sent.
#pragma once

#include <span>
#include <vector>

#include "codecs/prefix/header.h"
#include "llm/kv/state_store.h"

namespace tare {

/// An image is a slot's bytes in host memory, in which no token is tentative. `tokens` are those
/// that it holds: a page or more.
class StateConverter {
 public:
  StateConverter(dev::Device& device, const StateStore& store);

  [[nodiscard]] const std::vector<prefix::StateShape>& shapes() const { return shapes_; }
  void to_plain(std::span<const std::byte> image, int tokens, prefix::Bytes plain) const;
  /// The image must be all zeros so far.
  void from_plain(prefix::ConstBytes plain, int tokens, std::span<std::byte> image) const;

 private:
  /// Calls visit(in_image, in_plain) for each float, with its two offsets in bytes.
  template <class Visit>
  void for_each_float(int tokens, const Visit& visit) const;

  const StateStore& store_;
  std::vector<prefix::StateShape> shapes_;
  /// For each layer, where each element of a plain matrix is in a head.
  std::vector<std::vector<uint16_t>> indices_;
};

}  // namespace tare
