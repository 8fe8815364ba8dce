#include "codecs/array/chunks.h"

namespace tare::array {
namespace {

enum class TileKind : uint8_t { kExact, kLayered };

void append_streams(ByteVector& bytes, const CodedStreams& streams) {
  size_t room = bytes.size() + 3 * streams.size() + kChecksumBytes;
  for (const ConstBytes stream : streams) room += stream.size();
  bytes.reserve(room);
  for (const ConstBytes stream : streams) append_varint(bytes, stream.size());
  for (const ConstBytes stream : streams) bytes.insert(bytes.end(), stream.begin(), stream.end());
}

/// The chunk's checksum gives them the bytes that a decoder reads past their end.
StoredStreams take_streams(FieldReader& in) {
  StoredStreams streams{};
  uint32_t end = 0;
  for (uint32_t& each : streams.ends) {
    each = end += take_varint(in, kMaxTileValues, "a stream is too long");
  }
  streams.data = in.take(end).data();
  return streams;
}

template <class T>
void append_plan(ByteVector& bytes, const TilePlan& plan, int passes, const CodedStreams& mask) {
  for (const double number : {plan.centre, plan.radius, plan.finest}) {
    append(bytes, static_cast<T>(number));
  }
  for (int i = 0; plan.layers > 0 && i < passes; ++i) {
    append<uint8_t>(bytes, plan.axes[i] + kAxes * static_cast<int>(plan.splines[i]));
  }
  append<uint8_t>(bytes, plan.specials);
  if (plan.specials == 0) return;
  for (int i = 0; i < plan.specials; ++i) append<BitsOf<T>>(bytes, plan.special_bits[i]);
  append<uint8_t>(bytes, plan.mask_axis);
  append_streams(bytes, mask);
}

template <class T>
void take_plan(FieldReader& in, const TileShape& shape, int rungs, StoredTile& tile) {
  TilePlan& plan = tile.plan;
  plan.centre = in.take<T>();
  plan.radius = in.take<T>();
  plan.finest = in.take<T>();
  constexpr double kLargest = Limits<T>::kLargest;
  require(std::abs(plan.centre) <= kLargest && plan.radius >= 0 && plan.radius <= kLargest &&
              plan.finest >= Limits<T>::kSmallest && plan.finest <= kLargest,
          "a tile's range or step is impossible");
  plan.layers = count_layers(static_cast<T>(plan.radius), static_cast<T>(plan.finest));
  require(plan.layers <= rungs, "a tile needs more rungs than there are");
  TileShape passes = {};
  for (int i = 0; plan.layers > 0 && i < count_passes(shape); ++i) {
    const int64_t code = take_varint(in, kAxes * kSplines - 1, "a pass has an unknown spline");
    const auto axis = static_cast<int>(code % kAxes);
    require(++passes[axis] <= count_passes(shape[axis]), "an axis has too many passes");
    plan.axes[i] = static_cast<uint8_t>(axis);
    plan.splines[i] = static_cast<Spline>(code / kAxes);
  }
  plan.specials = static_cast<int>(take_varint(in, kMaxSpecials, "a tile has too many specials"));
  if (plan.specials == 0) return;
  for (int i = 0; i < plan.specials; ++i) plan.special_bits[i] = in.take<BitsOf<T>>();
  plan.mask_axis = static_cast<int>(take_varint(in, kAxes - 1, "a mask has an unknown axis"));
  tile.streams[0] = take_streams(in);
}

}  // namespace

TileChunks format_tile(const Entry& entry, const TileShape& shape, const TilePlan& plan,
                       std::span<const CodedStreams> streams) {
  TileChunks chunks(entry.rungs);
  append(chunks[0], TileKind::kLayered);
  with_float(entry.array.width(),
             [&]<class T>(T) { append_plan<T>(chunks[0], plan, count_passes(shape), streams[0]); });
  for (int layer = 0; layer < plan.layers; ++layer) {
    ByteVector& chunk = chunks[entry.rungs - plan.layers + layer];
    append(chunk, plan.tightening[layer]);
    append_streams(chunk, streams[1 + layer]);
  }
  for (ByteVector& chunk : chunks) {
    if (!chunk.empty()) seal(chunk);
  }
  return chunks;
}

StoredTile parse_tile(const Entry& entry, const TileShape& shape,
                      std::span<const ConstBytes> chunks) {
  StoredTile tile{};
  for (int rung = 0; rung < std::ssize(chunks); ++rung) {
    const bool is_absent = rung > 0 && chunks[rung].empty();
    FieldReader in(is_absent ? ConstBytes() : unseal(chunks[rung], "a chunk fails its checksum"));
    if (rung == 0) {
      const auto kind = static_cast<TileKind>(take_varint(in, 1, "a tile is of an unknown kind"));
      tile.plan.is_exact = kind == TileKind::kExact;
      if (tile.plan.is_exact) continue;
      require(entry.array.is_float(), "a tile of integers has layers");
      with_float(entry.array.width(),
                 [&]<class T>(T) { take_plan<T>(in, shape, entry.rungs, tile); });
    }
    if (rung >= entry.rungs - tile.plan.layers) {
      tile.plan.tightening[tile.layers] = take_varint(in, kMaxTightening, "a layer is too tight");
      tile.streams[++tile.layers] = take_streams(in);
    }
    require(in.left() == 0, "a chunk has spare bytes");
  }
  return tile;
}

TileChunks format_exact_tile(const Entry& entry, ConstBytes values, archive::ChunkCoder& coder) {
  TileChunks chunks(entry.rungs);
  ByteVector& chunk = chunks[0];
  const archive::Scratch<archive::kMaxStoredBytes> room;
  append(chunk, TileKind::kExact);
  for (size_t at = 0; at < values.size(); at += archive::kChunkBytes) {
    const ConstBytes piece = values.subspan(at, std::min(archive::kChunkBytes, values.size() - at));
    const size_t size = coder.encode(piece, entry.array.dtype, {}, room.data());
    chunk.reserve(chunk.size() + size + 2 * size_t{kChecksumBytes});
    append_varint(chunk, size);
    chunk.insert(chunk.end(), room.data(), room.data() + size);
  }
  seal(chunk);
  return chunks;
}

void decode_exact_tile(ConstBytes chunk, archive::Bytes values, archive::ChunkCoder& coder) {
  FieldReader in(chunk.first(chunk.size() - kChecksumBytes));
  take_varint(in, 0, "a tile is not exact");
  for (size_t at = 0; at < values.size(); at += archive::kChunkBytes) {
    const ConstBytes stored =
        in.take(take_varint(in, archive::kMaxStoredBytes, "a piece is too long"));
    const auto piece = values.subspan(at, std::min(archive::kChunkBytes, values.size() - at));
    require(!coder.decode(stored, piece).base_checksum, "a tile refers to a base");
  }
  require(in.left() == 0, "a chunk has spare bytes");
}

}  // namespace tare::array
