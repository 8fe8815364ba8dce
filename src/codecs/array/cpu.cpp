// The kernels of error-bounded arrays for the CPU. A thread takes a tile at a time.
#include <atomic>
#include <vector>

#include "codecs/array/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codecs/array/cpu.cpp"
#include <hwy/foreach_target.h>

#include "codecs/array/tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tare::array::HWY_NAMESPACE {

template <class T>
Range find_range_of(dev::Cpu& device, const Field& field, const Specials& specials) {
  const bool is_packed = field.is_packed();
  const Tiling tiling =
      Tiling::of(is_packed ? Extents{1, 1, 1, field.shape.volume()} : field.shape);
  std::vector<Range> ranges(tiling.count());
  device.pool.run(static_cast<int>(ranges.size()), [&](int index, int /*worker*/) HWY_ATTR {
    const Box box = tiling.box(index);
    T* values = is_packed ? reinterpret_cast<T*>(field.data) + box.origin[3]
                          : Workspace<T>(tiling.tile.volume(), 0).tile();
    if (!is_packed) copy_field(field.part(box), Field::packed(values, sizeof(T), box.shape));
    ranges[index] = survey(values, static_cast<int>(box.shape.volume()), specials).range;
  });
  Range whole;
  for (const Range& range : ranges) whole = whole.with(range);
  return whole;
}

template <class T>
void encode_tiles_of(dev::Cpu& device, const Field& field, std::span<const Box> tiles,
                     const Goal& goal, const TileSink& sink) {
  device.pool.run(static_cast<int>(tiles.size()), [&](int index, int /*worker*/) HWY_ATTR {
    const Box& box = tiles[index];
    Workspace<T> space(box.shape.volume(), goal.rungs);
    copy_field(field.part(box), Field::packed(space.tile(), sizeof(T), box.shape));
    CodedStreams streams[kMaxStreamSets];
    sink(index, encode_tile(space, box.tile_shape(), goal, streams), streams);
  });
}

template <class T>
bool decode_tiles_of(dev::Cpu& device, std::span<const StoredTile> tiles, const Field& field) {
  std::atomic<bool> is_sound = true;
  device.pool.run(static_cast<int>(tiles.size()), [&](int index, int /*worker*/) HWY_ATTR {
    const Box& box = tiles[index].box;
    Workspace<T> space(box.shape.volume(), tiles[index].layers);
    T* restored = decode_tile(tiles[index], space);
    if (restored == nullptr) {
      is_sound = false;
      return;
    }
    const Field tile = Field::packed(restored, sizeof(T), box.shape);
    const Box wanted = box.within(field.shape);
    copy_field(tile.part(wanted.from(box.origin)), field.part(wanted));
  });
  return is_sound;
}

Range find_range(dev::Cpu& device, const Field& field, const Specials& specials) {
  return (field.width == 4 ? find_range_of<float> : find_range_of<double>)(device, field, specials);
}

void encode_tiles(dev::Cpu& device, const Field& field, std::span<const Box> tiles,
                  const Goal& goal, const TileSink& sink) {
  const auto encode = field.width == 4 ? encode_tiles_of<float> : encode_tiles_of<double>;
  encode(device, field, tiles, goal, sink);
}

bool decode_tiles(dev::Cpu& device, std::span<const StoredTile> tiles, const Field& field) {
  return (field.width == 4 ? decode_tiles_of<float> : decode_tiles_of<double>)(device, tiles,
                                                                               field);
}

}  // namespace tare::array::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
#include "device/dispatch.h"

namespace tare::array {

HWY_EXPORT(find_range);
HWY_EXPORT(encode_tiles);
HWY_EXPORT(decode_tiles);

}  // namespace tare::array

namespace tare::cpu {

using namespace array;

Range find_range(dev::Cpu& device, const Field& field, const Specials& specials) {
  return TARE_DISPATCH(find_range)(device, field, specials);
}

void encode_tiles(dev::Cpu& device, const Field& field, std::span<const Box> tiles,
                  const Goal& goal, const TileSink& sink) {
  TARE_DISPATCH(encode_tiles)(device, field, tiles, goal, sink);
}

bool decode_tiles(dev::Cpu& device, std::span<const StoredTile> tiles, const Field& field) {
  return TARE_DISPATCH(decode_tiles)(device, tiles, field);
}

void download_field(dev::Cpu& /*device*/, const Field& from, const Field& to) {
  copy_field(from, to);
}

void upload_field(dev::Cpu& /*device*/, const Field& from, const Field& to) {
  copy_field(from, to);
}

}  // namespace tare::cpu
#endif
