// One tile from values to streams and back, on the CPU.
#if defined(TARE_CODECS_ARRAY_TILES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TARE_CODECS_ARRAY_TILES_INL_H
#undef TARE_CODECS_ARRAY_TILES_INL_H
#else
#define TARE_CODECS_ARRAY_TILES_INL_H
#endif

#include <limits>

#include "codecs/array/kernels.h"
#include "codecs/array/sweep-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tare::array::HWY_NAMESPACE {

struct Survey {
  Range range;
  bool has_specials;
};

template <class T>
Survey survey(const T* values, int count, const Specials& specials) {
  constexpr hn::ScalableTag<T> d;
  constexpr int kLanes = hn::MaxLanes(d);
  constexpr int kWays = 4;
  constexpr T kInfinity = std::numeric_limits<T>::infinity();
  const auto ceiling = hn::Set(d, static_cast<T>(specials.ceiling));
  const auto fill = hn::Set(d, static_cast<T>(specials.fill));
  const auto most = hn::Set(d, kInfinity);
  const auto least = hn::Set(d, -kInfinity);
  auto low = most;
  auto high = least;
  auto all_ordinary = hn::FirstN(d, kLanes);
  int i = 0;
  for (; i + kWays * kLanes <= count; i += kWays * kLanes) {
#pragma GCC unroll 4
    for (int way = 0; way < kWays; ++way) {
      const auto value = hn::LoadU(d, values + i + way * kLanes);
      const auto is_ordinary = hn::AndNot(value == fill, hn::Abs(value) < ceiling);
      all_ordinary = hn::And(all_ordinary, is_ordinary);
      low = hn::Min(low, hn::IfThenElse(is_ordinary, value, most));
      high = hn::Max(high, hn::IfThenElse(is_ordinary, value, least));
    }
  }
  Survey found = {{hn::GetLane(hn::MinOfLanes(d, low)), hn::GetLane(hn::MaxOfLanes(d, high))},
                  !hn::AllTrue(d, all_ordinary)};
  for (; i < count; ++i) {
    found.has_specials |= specials.has(values[i]);
    if (!specials.has(values[i])) found.range = found.range.with({values[i], values[i]});
  }
  return found;
}

// The loops over masks are left to the compiler, which makes vectors of them for each target.

/// Lists the specials in the order in which they first come, marks them in the mask, and puts NaNs
/// in their places. Returns false if there are too many.
template <class T>
bool mask_specials(TilePlan& plan, const Specials specials, int count, T* HWY_RESTRICT tile,
                   uint8_t* HWY_RESTRICT mask) {
  constexpr uint8_t kUnlisted = 255;
  const auto ceiling = static_cast<T>(specials.ceiling);
  const auto fill = static_cast<T>(specials.fill);
  for (int i = 0; i < count; ++i) {
    mask[i] = (std::fabs(tile[i]) < ceiling) & (tile[i] != fill) ? 0 : kUnlisted;
  }
  while (const auto* first = static_cast<uint8_t*>(std::memchr(mask, kUnlisted, count))) {
    if (plan.specials == kMaxSpecials) return false;
    const auto bits = bit_cast<BitsOf<T>>(tile[first - mask]);
    plan.special_bits[plan.specials++] = bits;
    const auto number = static_cast<uint8_t>(plan.specials);
    for (int i = 0; i < count; ++i) {
      mask[i] = std::bit_cast<BitsOf<T>>(tile[i]) == bits ? number : mask[i];
    }
  }
  for (int i = 0; i < count; ++i) {
    tile[i] = mask[i] == 0 ? tile[i] : std::numeric_limits<T>::quiet_NaN();
  }
  return true;
}

/// Returns how many of the nibbles are steps.
inline int subtract_mask(const uint8_t* HWY_RESTRICT mask, int count, int stride,
                         uint8_t* HWY_RESTRICT nibbles) {
  nibbles[0] = (mask[0] + kNoStep) & 15;
  for (int i = 1; i < stride; ++i) nibbles[i] = (mask[i] - mask[i - 1] + kNoStep) & 15;
  for (int i = stride; i < count; ++i) nibbles[i] = (mask[i] - mask[i - stride] + kNoStep) & 15;
  int steps = 0;
  for (int i = 0; i < count; ++i) steps += nibbles[i] != kNoStep ? 1 : 0;
  return steps;
}

inline void add_mask(const uint8_t* HWY_RESTRICT symbols, int count, int stride,
                     uint8_t* HWY_RESTRICT mask) {
  const int serial = stride == 1 ? count : stride;
  for (int i = 0, sum = 0; i < serial; ++i) mask[i] = (sum += (symbols[i] >> 4) - kNoStep) & 15;
  for (int first = serial; first < count; first += stride) {
    for (int i = first; i < first + stride; ++i) {
      mask[i] = (mask[i - stride] + (symbols[i] >> 4) - kNoStep) & 15;
    }
  }
}

/// Puts `special` wherever the mask has `number`.
template <class Bits>
void fill_holes(const uint8_t* HWY_RESTRICT mask, int count, uint8_t number, Bits special,
                void* HWY_RESTRICT tile) {
  using Word [[gnu::may_alias]] = Bits;
  auto* words = static_cast<Word*>(tile);
  for (int i = 0; i < count; ++i) words[i] = mask[i] == number ? special : words[i];
}

inline void classify(const Codebook& book, const uint8_t* nibbles, int blocks, uint8_t* classes) {
  constexpr hn::CappedTag<uint8_t, kBlock> d;
  constexpr hn::RebindToSigned<decltype(d)> signed_bytes;
  constexpr hn::Repartition<uint64_t, decltype(d)> words;
  for (int block = 0; block < blocks; ++block, nibbles += kBlock) {
    auto sums = hn::Zero(d);
    auto most = hn::Zero(signed_bytes);
    int moved = 0;
    for (size_t i = 0; i < kBlock; i += hn::MaxLanes(d)) {
      const auto nibble = hn::BitCast(signed_bytes, hn::Load(d, nibbles + i));
      const auto steps = hn::Abs(nibble - hn::Set(signed_bytes, kNoStep));
      sums += hn::BitCast(d, steps);
      most = hn::Max(most, steps);
      moved += static_cast<int>(hn::CountTrue(signed_bytes, steps > hn::Zero(signed_bytes)));
    }
    classes[block] = 0;
    if (moved == 0) continue;
    const auto exceeds = [&](int8_t limit) HWY_ATTR {
      return hn::AllFalse(signed_bytes, most > hn::Set(signed_bytes, limit)) ? 0 : 1;
    };
    const auto sum = static_cast<int>(hn::GetLane(hn::SumOfLanes(words, hn::SumsOf8(sums))));
    classes[block] =
        BlockSteps{sum, moved, exceeds(1) + exceeds(2) + exceeds(4)}.choose_class(book);
  }
}

template <class T>
[[gnu::flatten]] CodedStreams encode_set(Workspace<T>& space, int set, int count) {
  const int blocks = ceil_div(count, kBlock);
  uint8_t* nibbles = space.symbols(set);
  std::fill(nibbles + count, nibbles + blocks * kBlock, kNoStep);
  classify(codebook(), nibbles, blocks, space.classes());
  uint32_t sizes[kStreams];
  encode_blocks(codebook(), reinterpret_cast<const uint64_t*>(nibbles), space.classes(), blocks,
                space.streams(set), space.capacity(), sizes);
  CodedStreams streams;
  for (int i = 0; i < kStreams; ++i)
    streams[i] = {space.streams(set) + i * space.capacity(), sizes[i]};
  return streams;
}

[[gnu::flatten]] HWY_NOINLINE inline bool decode_set(const StoredStreams& streams, int count,
                                                     uint8_t* symbols) {
  return decode_blocks(codebook(), streams, ceil_div(count, kBlock),
                       reinterpret_cast<uint64_t*>(symbols));
}

template <Direction kDirection, class T>
void sweep(const TilePlan& plan, const TileShape& shape, int layers, Workspace<T>& space) {
  if (plan.specials > 0) return Sweep<T, kDirection, true>(plan, layers, space).run(shape);
  Sweep<T, kDirection, false>(plan, layers, space).run(shape);
}

/// Codes the tile in the workspace. `streams` gets the mask's, and then each layer's.
template <class T>
TilePlan encode_tile(Workspace<T>& space, const TileShape& shape, const Goal& goal,
                     CodedStreams* streams) {
  const int count = shape.volume();
  const Survey found = survey(space.tile(), count, goal.specials);
  TilePlan plan{};
  plan_layers<T>(plan, found.range, goal);
  const Specials specials = with_plateau(goal.specials, space.tile(), count, found.range, plan);
  if (!plan.is_exact && (found.has_specials || specials.has_fill() != goal.specials.has_fill())) {
    plan.is_exact = !mask_specials(plan, specials, count, space.tile(), space.mask());
  }
  if (plan.is_exact) return plan;
  if (plan.specials > 0) {
    const auto subtract = [&](int axis) HWY_ATTR {
      return subtract_mask(space.mask(), count, shape.volume(axis + 1), space.symbols(0));
    };
    for (int axis = 0, fewest = count + 1; axis < kAxes; ++axis) {
      const int steps = shape[axis] > 1 ? subtract(axis) : fewest;
      if (steps < fewest) plan.mask_axis = axis;
      fewest = std::min(fewest, steps);
    }
    subtract(plan.mask_axis);
    streams[0] = encode_set(space, 0, count);
  }
  if (plan.layers == 0) return plan;
  PassCosts costs;
  for (int axis = 0; axis < kAxes; ++axis) {
    for (int level = 0; 1 << level < shape[axis]; ++level) {
      costs[axis][level] = sample_pass(space.tile(), shape, plan, axis, level);
    }
  }
  plan_passes<T>(plan, shape, costs);
  sweep<Direction::kEncode>(plan, shape, plan.layers, space);
  for (int set = 1; set <= plan.layers; ++set) streams[set] = encode_set(space, set, count);
  return plan;
}

/// Returns where in the workspace the values are, or null if the tile is malformed.
template <class T>
T* decode_tile(const StoredTile& stored, Workspace<T>& space) {
  const TilePlan& plan = stored.plan;
  const TileShape shape = stored.box.tile_shape();
  const int count = shape.volume();
  T* tile = space.tile();
  const uint8_t* mask = space.mask();
  for (int set = plan.specials > 0 ? 0 : 1; set <= stored.layers; ++set) {
    if (!decode_set(stored.streams[set], count, space.symbols(set))) return nullptr;
  }
  if (plan.specials > 0) {
    add_mask(space.symbols(0), count, shape.volume(plan.mask_axis + 1), space.mask());
    uint8_t highest = 0;
    for (int i = 0; i < count; ++i) highest = std::max(highest, mask[i]);
    if (highest > plan.specials) return nullptr;
    for (int i = 0; i < count; ++i)
      tile[i] = mask[i] == 0 ? 0 : std::numeric_limits<T>::quiet_NaN();
  }
  if (stored.layers == 0) {
    std::fill_n(tile, count, static_cast<T>(plan.centre));
  } else {
    sweep<Direction::kDecode>(plan, shape, stored.layers, space);
    tile = space.grid(stored.layers - 1, 0);
  }
  for (int i = 0; i < plan.specials; ++i) {
    fill_holes(mask, count, i + 1, static_cast<BitsOf<T>>(plan.special_bits[i]), tile);
  }
  return tile;
}

}  // namespace tare::array::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
