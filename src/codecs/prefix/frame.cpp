#include "codecs/prefix/frame.h"

#include <algorithm>

namespace tare::prefix {
namespace {

using archive::kChunkBytes;
using archive::require;

enum class Coding : uint8_t { kRaw, kChunks, kQuantised };

/// Errors in values cost more than those in keys, and those in early layers more than later ones.
/// On SmolLM2-135M, leaning both ways divides the divergence at 2.5 bits by about three.
float bits_for(const Frame& frame, Part part) {
  constexpr float kLean = 0.8F;
  const KvProfile profile = frame.header.profile;
  const float mean = profile == KvProfile::kHigh     ? 5.F
                     : profile == KvProfile::kMedium ? 3.7F
                                                     : 2.3F;
  const float depth = (static_cast<float>(frame.layer) + 0.5F) /
                      static_cast<float>(frame.header.identity.layers.size());
  return mean + kLean * (0.5F - depth) + kLean * (part == Part::kValues ? 0.5F : -0.5F);
}

bool may_quantise(const Frame& frame) {
  return is_lossy(frame.header.profile) && frame.header.identity.is_exact() && !frame.is_state();
}

}  // namespace

ConstBytes FrameCoder::encode(const Frame& frame, ConstBytes plain) {
  coded_.resize(std::max(coded_.size(), frame.most_bytes() + archive::kMaxStoredBytes));
  FieldWriter out{coded_.data()};
  if (frame.is_state()) {
    encode_exact(frame, DType::kF32, plain, out);
  } else {
    const size_t keys = frame.block(Part::kKeys).bytes();
    encode_block(frame, Part::kKeys, plain.first(keys), out);
    encode_block(frame, Part::kValues, plain.subspan(keys), out);
  }
  return {coded_.data(), out.next};
}

void FrameCoder::decode(const Frame& frame, ConstBytes coded, Bytes plain) {
  FieldReader in(coded);
  const size_t first = frame.is_state() ? plain.size() : frame.block(Part::kKeys).bytes();
  decode_block(frame, Part::kKeys, in, plain.first(first));
  if (!frame.is_state()) decode_block(frame, Part::kValues, in, plain.subspan(first));
  require(in.left() == 0, "bytes follow a frame's values");
}

void FrameCoder::encode_block(const Frame& frame, Part part, ConstBytes plain, FieldWriter& out) {
  const Block block = frame.block(part);
  if (may_quantise(frame)) {
    FieldWriter attempt = out;
    attempt.put(Coding::kQuantised);
    if (quantiser_.encode(block, plain, bits_for(frame, part), attempt)) {
      out = attempt;
      return;
    }
  }
  // A cache's codes are bytes with nothing to them but their counts, as FP8 numbers are.
  const DType dtype = block.format() == KvFormat::kExact ? block.layer.dtype : DType::kF8E4M3;
  encode_exact(frame, dtype, plain, out);
}

void FrameCoder::encode_exact(const Frame& frame, DType dtype, ConstBytes plain, FieldWriter& out) {
  if (frame.header.profile == KvProfile::kRaw) {
    out.put(Coding::kRaw);
    out.put_bytes(plain);
    return;
  }
  out.put(Coding::kChunks);
  for (size_t first = 0; first < plain.size(); first += kChunkBytes) {
    const ConstBytes chunk = plain.subspan(first, std::min(kChunkBytes, plain.size() - first));
    const size_t size = chunks_.encode(chunk, dtype, {}, out.next + sizeof(uint32_t));
    out.put<uint32_t>(size);
    out.next += size;
  }
}

void FrameCoder::decode_block(const Frame& frame, Part part, FieldReader& in, Bytes plain) {
  switch (in.take<Coding>()) {
    case Coding::kRaw:
      std::ranges::copy(in.take(plain.size()), plain.begin());
      return;
    case Coding::kChunks:
      for (size_t first = 0; first < plain.size(); first += kChunkBytes) {
        const Bytes chunk = plain.subspan(first, std::min(kChunkBytes, plain.size() - first));
        require(!chunks_.decode(in.take(in.take<uint32_t>()), chunk).base_checksum,
                "a chunk holds differences");
      }
      return;
    case Coding::kQuantised:
      require(may_quantise(frame), "a frame is lossy, though its header says that none is");
      quantiser_.decode(frame.block(part), in, plain);
      return;
  }
  throw archive::Malformed("a frame has an unknown coding");
}

}  // namespace tare::prefix
