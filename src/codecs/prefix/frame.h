// A frame: one layer's keys and values in one run, coded as a profile asks, or one layer's state.
#pragma once

#include "codecs/archive/chunk.h"
#include "codecs/prefix/quantiser.h"

namespace tare::prefix {

struct Frame {
  const Header& header;
  size_t layer;  ///< The recurrent layers are numbered after the others.
  Extent extent;

  /// How many a run has.
  static size_t count_in(const Identity& identity, Extent extent) {
    return identity.layers.size() + (extent.has_states ? identity.states.size() : 0);
  }
  [[nodiscard]] bool is_state() const { return layer >= header.identity.layers.size(); }
  [[nodiscard]] Block block(Part part) const {
    return {header.identity.layers[layer], part, extent};
  }
  [[nodiscard]] size_t plain_bytes() const {
    if (is_state()) return header.identity.states[layer - header.identity.layers.size()].bytes();
    return block(Part::kKeys).bytes() + block(Part::kValues).bytes();
  }
  /// The format's limit on its coded size.
  [[nodiscard]] size_t most_bytes() const { return plain_bytes() + plain_bytes() / 1024 + 256; }
};

/// One thread's working memory.
class FrameCoder {
 public:
  /// The result lasts until the next call.
  ConstBytes encode(const Frame& frame, ConstBytes plain);
  /// Fills all of `plain`, or throws archive::Malformed.
  void decode(const Frame& frame, ConstBytes coded, Bytes plain);

 private:
  void encode_block(const Frame& frame, Part part, ConstBytes plain, FieldWriter& out);
  void decode_block(const Frame& frame, Part part, FieldReader& in, Bytes plain);
  void encode_exact(const Frame& frame, DType dtype, ConstBytes plain, FieldWriter& out);

  archive::ChunkCoder chunks_;
  Quantiser quantiser_;
  std::vector<uint8_t> coded_;
};

}  // namespace tare::prefix
