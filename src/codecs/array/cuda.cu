// The kernels of error-bounded arrays for a GPU. A block takes a tile, or one set of its streams.
//
// A tile's values and symbols lie in global memory. Each layer refines the one before it in place,
// a pass at a time, with a thread for each new point.
#include <algorithm>
#include <vector>

#include "codecs/array/kernels.h"
#include "device/warp.cuh"

namespace tare::cuda {
namespace {

using namespace array;

constexpr int kTileThreads = 256;
constexpr int kSetThreads = 64;

/// The working memory of a launch. A set's symbols are whole blocks, a byte each.
struct TileMemory {
  std::byte* floats;  ///< Two for each value of each tile.
  uint8_t* masks;
  uint8_t* all_symbols;
  int values;  ///< Room for those of one tile.
  int sets;

  template <class T>
  [[nodiscard]] __device__ T* restored(int64_t tile) const {
    return reinterpret_cast<T*>(floats) + 2 * tile * values;
  }
  /// With NaNs in their holes.
  template <class T>
  [[nodiscard]] __device__ T* originals(int64_t tile) const {
    return restored<T>(tile) + values;
  }
  [[nodiscard]] __device__ uint8_t* mask(int64_t tile) const { return masks + tile * values; }
  [[nodiscard]] __device__ uint8_t* symbols(int64_t tile, int set) const {
    return all_symbols + (tile * sets + set) * values;
  }
};

/// Where a set's streams lie among those of the launch.
struct SetPlace {
  uint32_t begin;
  uint32_t sizes[kStreams];
};

/// The coordinates of position `index` in row-major order.
template <class Index>
__device__ PerAxis<Index> coordinates(Index index, const PerAxis<Index>& shape) {
  PerAxis<Index> at{};
#pragma unroll
  for (int axis = kAxes - 1; axis >= 0; --axis) {
    at[axis] = index % shape[axis];
    index /= shape[axis];
  }
  return at;
}

template <class T, class Index>
__device__ T& value_at(const Field& field, const PerAxis<Index>& at) {
  int64_t offset = 0;
#pragma unroll
  for (int axis = 0; axis < kAxes; ++axis) offset += at[axis] * field.strides[axis];
  return reinterpret_cast<T*>(field.data)[offset];
}

/// Calls work(index) for each index below `count`, and waits for the block.
template <class Work>
__device__ void in_parallel(int count, const Work& work) {
  for (int i = thread_id(); i < count; i += block_threads()) work(i);
  __syncthreads();
}

template <class Work>
__device__ void on_one_thread(const Work& work) {
  in_parallel(1, [&](int) { work(); });
}

/// Calls visit(index, value) for each value of the box. Thread 0 gets the ordinary ones' range.
template <class T, class Visit>
__device__ Range survey(const Field& field, const Box& box, const Specials& specials,
                        const Visit& visit) {
  __shared__ double lows[kTileThreads];
  __shared__ double highs[kTileThreads];
  const Field part = field.part(box);
  const TileShape shape = box.tile_shape();
  auto low = static_cast<T>(HUGE_VAL);
  T high = -low;
  for (int i = thread_id(); i < shape.volume(); i += block_threads()) {
    const T value = value_at<T>(part, coordinates(i, shape));
    visit(i, value);
    if (specials.has(value)) continue;
    low = value < low ? value : low;
    high = value > high ? value : high;
  }
  lows[thread_id()] = low;
  highs[thread_id()] = high;
  __syncthreads();
  Range range;
  for (int i = 0; thread_id() == 0 && i < block_threads(); ++i) {
    range = range.with({lows[i], highs[i]});
  }
  return range;
}

/// As the CPU's mask_specials. It sets `is_exact` if there are too many.
template <class T>
__device__ void mask_specials(TilePlan& plan, const Specials& specials, int count, T* tile,
                              uint8_t* mask) {
  in_parallel(count, [&](int i) { mask[i] = 0; });
  for (int number = 1;; ++number) {
    int from_end = 0;
    for (int i = thread_id(); from_end == 0 && i < count; i += block_threads()) {
      if (mask[i] == 0 && specials.has(tile[i])) from_end = count - i;
    }
    from_end = reduce_block(from_end, Max());
    if (from_end == 0) return;
    if (number > kMaxSpecials) return on_one_thread([&] { plan.is_exact = true; });
    on_one_thread(
        [&] { plan.special_bits[plan.specials++] = bit_cast<BitsOf<T>>(tile[count - from_end]); });
    in_parallel(count, [&](int i) {
      if (mask[i] != 0 || bit_cast<BitsOf<T>>(tile[i]) != plan.special_bits[number - 1]) return;
      mask[i] = number;
      tile[i] = static_cast<T>(NAN);
    });
  }
}

/// Along the axis that leaves the fewest steps.
__device__ void subtract_mask(TilePlan& plan, const TileShape& shape, const uint8_t* mask,
                              uint8_t* nibbles) {
  const int count = shape.volume();
  const auto nibble = [&](int i, int stride) {
    return (mask[i] - (i == 0 ? 0 : mask[i - mask_lag(i, stride)]) + kNoStep) & 15;
  };
  int best = 0;
  for (int axis = 0, fewest = count + 1; axis < kAxes; ++axis) {
    const int stride = shape.volume(axis + 1);
    if (shape.volume(axis) == stride) continue;
    int steps = 0;
    for (int i = thread_id(); i < count; i += block_threads()) {
      steps += nibble(i, stride) != kNoStep ? 1 : 0;
    }
    steps = reduce_block(steps, Sum());
    if (steps < fewest) best = axis;
    fewest = min(fewest, steps);
  }
  if (thread_id() == 0) plan.mask_axis = best;
  in_parallel(count, [&](int i) { nibbles[i] = nibble(i, shape.volume(best + 1)); });
}

__device__ void add_mask(const uint8_t* symbols, int count, int stride, uint8_t* mask) {
  // In the first part each point follows its neighbour, so the threads sum a piece each.
  __shared__ int sums[kTileThreads];
  const auto step = [&](int i) { return (symbols[i] >> 4) - kNoStep; };
  const int chained = stride == 1 ? count : stride;
  const int piece = ceil_div(chained, kTileThreads);
  const int begin = thread_id() * piece;
  const int end = min(begin + piece, chained);
  int sum = 0;
  for (int i = begin; i < end; ++i) sum += step(i);
  sums[thread_id()] = sum;
  __syncthreads();
  sum = 0;
  for (int i = 0; i < thread_id(); ++i) sum += sums[i];
  for (int i = begin; i < end; ++i) mask[i] = (sum += step(i)) & 15;
  __syncthreads();
  in_parallel(chained, [&](int first) {
    int number = mask[first];
    for (int i = first + chained; i < count; i += stride) mask[i] = (number += step(i)) & 15;
  });
}

/// Restores the block's tile through so many layers. An encoder finds the symbols as it goes.
template <class T, bool kEncodes>
__device__ void sweep(const TilePlan& plan, const TileShape& shape, int layers,
                      const TileMemory& memory) {
  __shared__ Pass passes[kMaxPasses];
  __shared__ Step<T> steps[kMaxPasses + 1][kMaxRungs];  // The first point's come first.
  const int count = count_passes(shape);
  if (thread_id() == 0) list_passes(plan, shape, passes);
  in_parallel(count + 1, [&](int i) { list_steps(plan, count - i, steps[i]); });
  T* restored = memory.restored<T>(blockIdx.x);
  const T* originals = memory.originals<T>(blockIdx.x);
  const uint8_t* mask = memory.mask(blockIdx.x);
  const auto centre = static_cast<T>(plan.centre);
  const auto radius = static_cast<T>(plan.radius);
  for (int layer = 0; layer < layers; ++layer) {
    uint8_t* symbols = memory.symbols(blockIdx.x, 1 + layer);
    const auto refine = [&](int index, T predicted, const Step<T>& step, uint8_t& symbol) {
      const bool is_hole = plan.specials > 0 && mask[index] != 0;
      const T middle = is_hole || layer == 0 ? centre : restored[index];
      const T reach = is_hole ? radius : step.reach;
      const T base = min(max(predicted, middle - reach), middle + reach);
      const T sign = predicted > middle ? -1 : 1;
      T rounded = kRounder<T> + static_cast<T>(kEncodes ? 0 : (symbol >> 4) - kNoStep);
      if (kEncodes) {
        if (!is_hole) rounded += (originals[index] - base) * (sign * step.inverse);
        symbol = static_cast<uint8_t>(bit_cast<BitsOf<T>>(rounded));
      }
      restored[index] = base + (rounded - kRounder<T>)*(sign * step.size);
    };
    on_one_thread([&] { refine(0, 0, steps[0][layer], symbols[0]); });
    for (int i = 0; i < count; ++i) {
      const Pass& pass = passes[i];
      TileShape fresh{};
#pragma unroll
      for (int axis = 0; axis < kAxes; ++axis) {
        fresh[axis] = pass.grid[axis] / (axis == pass.axis ? 2 : 1);
      }
      const int stride = shape.volume(pass.axis + 1) * pass.spacing[pass.axis];
      in_parallel(fresh.volume(), [&](int point) {
        TileShape at = coordinates(point, fresh);
        int index = 0;
        int along = 0;
#pragma unroll
        for (int axis = 0; axis < kAxes; ++axis) {
          if (axis == pass.axis) along = at[axis] = 2 * at[axis] + 1;
          index = index * shape[axis] + at[axis] * pass.spacing[axis];
        }
        const auto stencil = Stencil<T>::of(pass.spline, along, pass.length());
        refine(index, stencil.predict(restored + index, stride), steps[1 + i][layer],
               symbols[pass.first_symbol + point]);
      });
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kTileThreads)
    find_ranges(Field field, const Box* boxes, Specials specials, Range* ranges) {
  wait_for_inputs();
  const Range range = survey<T>(field, boxes[blockIdx.x], specials, [](int, T) {});
  if (thread_id() == 0) ranges[blockIdx.x] = range;
}

template <class T>
__global__ void __launch_bounds__(kTileThreads, 1)
    plan_tiles(Field field, const Box* boxes, Goal goal, TileMemory memory, TilePlan* plans) {
  __shared__ TilePlan plan;
  __shared__ Specials specials;
  __shared__ PassCosts costs;
  wait_for_inputs();
  const TileShape shape = boxes[blockIdx.x].tile_shape();
  T* tile = memory.originals<T>(blockIdx.x);
  const Range range =
      survey<T>(field, boxes[blockIdx.x], goal.specials, [&](int i, T value) { tile[i] = value; });
  on_one_thread([&] {
    plan = {};
    plan_layers<T>(plan, range, goal);
    specials = with_plateau(goal.specials, tile, shape.volume(), range, plan);
  });
  uint8_t* mask = memory.mask(blockIdx.x);
  if (!plan.is_exact) mask_specials(plan, specials, shape.volume(), tile, mask);
  if (!plan.is_exact && plan.specials > 0) {
    subtract_mask(plan, shape, mask, memory.symbols(blockIdx.x, 0));
  }
  if (!plan.is_exact && plan.layers > 0) {
    in_parallel(kAxes * kMaxPasses, [&](int i) {
      const int axis = i / kMaxPasses;
      const int level = i % kMaxPasses;
      if (1 << level < shape[axis])
        costs[axis][level] = sample_pass(tile, shape, plan, axis, level);
    });
    on_one_thread([&] { plan_passes<T>(plan, shape, costs); });
  }
  if (thread_id() == 0) plans[blockIdx.x] = plan;
}

template <class T>
__global__ void __launch_bounds__(kTileThreads, 2)
    quantise_tiles(const Box* boxes, const TilePlan* plans, TileMemory memory) {
  wait_for_inputs();
  const TilePlan& plan = plans[blockIdx.x];
  if (plan.is_exact || plan.layers == 0) return;
  sweep<T, true>(plan, boxes[blockIdx.x].tile_shape(), plan.layers, memory);
}

TARE_HOST_DEVICE bool has_set(const TilePlan& plan, int layers, int set) {
  return !plan.is_exact && (set == 0 ? plan.specials > 0 : set <= layers);
}

__device__ BlockSteps measure_block(const uint64_t* block) {
  BlockSteps steps{};
  int most = 0;
  for (int i = 0; i < kBlock; ++i) {
    const int step = std::abs(static_cast<int>(block[i / 8] >> i % 8 * 8 & 15) - kNoStep);
    steps.sum += step;
    steps.moved += min(step, 1);
    most = max(most, step);
  }
  steps.width = (most > 1 ? 1 : 0) + (most > 2 ? 1 : 0) + (most > 4 ? 1 : 0);
  return steps;
}

/// Block (tile, set) writes its streams in its part of `room`, and then appends them to `packed`.
__global__ void __launch_bounds__(kSetThreads)
    encode_sets(const Codebook* book, const Box* boxes, const TilePlan* plans, TileMemory memory,
                uint8_t* room, SetPlace* places, uint32_t* packed_bytes, uint8_t* packed) {
  __shared__ uint8_t classes[kMaxTileValues / kBlock];
  wait_for_inputs();
  const auto set = static_cast<int>(blockIdx.y);
  if (!has_set(plans[blockIdx.x], plans[blockIdx.x].layers, set)) return;
  const int count = boxes[blockIdx.x].tile_shape().volume();
  const int blocks = ceil_div(count, kBlock);
  uint8_t* nibbles = memory.symbols(blockIdx.x, set);
  const auto* words = reinterpret_cast<const uint64_t*>(nibbles);
  in_parallel(blocks * kBlock - count, [&](int i) { nibbles[count + i] = kNoStep; });
  in_parallel(blocks, [&](int i) {
    classes[i] = measure_block(words + i * kQuarters).choose_class(*book);
  });
  const int64_t number = int64_t{blockIdx.x} * memory.sets + set;
  const int capacity = stream_capacity(memory.values);
  room += number * kStreams * capacity;
  SetPlace& place = places[number];
  on_one_thread([&] {
    encode_blocks(*book, words, classes, blocks, room, capacity, place.sizes);
    uint32_t bytes = 0;
    for (const uint32_t size : place.sizes) bytes += size;
    place.begin = atomicAdd(packed_bytes, bytes);
  });
  packed += place.begin;
  for (int stream = 0; stream < kStreams; packed += place.sizes[stream++]) {
    in_parallel(place.sizes[stream], [&](int i) { packed[i] = room[stream * capacity + i]; });
  }
}

/// A set's codes can only be found one after another, so a block is one thread.
__global__ void decode_sets(const Codebook* book, const StoredTile* tiles, TileMemory memory,
                            uint32_t* faults) {
  wait_for_inputs();
  const StoredTile& tile = tiles[blockIdx.x];
  const auto set = static_cast<int>(blockIdx.y);
  if (thread_id() > 0 || !has_set(tile.plan, tile.layers, set)) return;
  const int blocks = ceil_div(tile.box.tile_shape().volume(), kBlock);
  auto* symbols = reinterpret_cast<uint64_t*>(memory.symbols(blockIdx.x, set));
  if (!decode_blocks(*book, tile.streams[set], blocks, symbols)) atomicAdd(faults, 1U);
}

template <class T>
__global__ void __launch_bounds__(kTileThreads, 2)
    restore_tiles(const StoredTile* tiles, TileMemory memory, Field field, uint32_t* faults) {
  wait_for_inputs();
  const StoredTile& tile = tiles[blockIdx.x];
  const TilePlan& plan = tile.plan;
  const TileShape shape = tile.box.tile_shape();
  uint8_t* mask = memory.mask(blockIdx.x);
  if (plan.specials > 0) {
    add_mask(memory.symbols(blockIdx.x, 0), shape.volume(), shape.volume(plan.mask_axis + 1), mask);
  }
  if (tile.layers > 0) sweep<T, false>(plan, shape, tile.layers, memory);
  const T* restored = memory.restored<T>(blockIdx.x);
  in_parallel(shape.volume(), [&](int i) {
    const int number = plan.specials > 0 ? mask[i] : 0;
    if (number > plan.specials) atomicAdd(faults, 1U);
    const TileShape inside = coordinates(i, shape);
    Extents at{};
#pragma unroll
    for (int axis = 0; axis < kAxes; ++axis) {
      at[axis] = tile.box.origin[axis] + inside[axis];
      if (at[axis] < 0 || at[axis] >= field.shape[axis]) return;
    }
    const T value = tile.layers > 0 ? restored[i] : static_cast<T>(plan.centre);
    value_at<BitsOf<T>>(field, at) = number > 0
                                         ? static_cast<BitsOf<T>>(plan.special_bits[number - 1])
                                         : bit_cast<BitsOf<T>>(value);
  });
}

template <class Word>
__global__ void __launch_bounds__(kTileThreads) copy_values(Field from, Field to) {
  wait_for_inputs();
  const int64_t index = int64_t{blockIdx.x} * kTileThreads + thread_id();
  if (index >= from.shape.volume()) return;
  const Extents at = coordinates(index, from.shape);
  value_at<Word>(to, at) = value_at<Word>(from, at);
}

void launch_copy(Gpu& gpu, const Field& from, const Field& to) {
  const auto blocks = static_cast<unsigned>(ceil_div(from.shape.volume(), kTileThreads));
  with_width(from.width, [&]<class Word>(Word) {
    launch(gpu, copy_values<Word>, blocks, kTileThreads, 0, from, to);
  });
}

/// The device memory of one call, which ends by waiting for the GPU.
class CallMemory {
 public:
  explicit CallMemory(Gpu& gpu) : gpu_(gpu) {}

  /// Zeroed.
  template <class T>
  T* allocate(int64_t count) {
    return buffers_.emplace_back(gpu_.allocate(count * int64_t{sizeof(T)})).template as<T>();
  }

  template <class T>
  const T* upload(std::span<const T> values) {
    T* copy = allocate<T>(std::ssize(values));
    gpu_.upload(copy, std::as_bytes(values));
    return copy;
  }

  template <class T>
  std::vector<T> download(const T* from, int64_t count) {
    std::vector<T> values(count);
    gpu_.download(std::as_writable_bytes(std::span(values)), from);
    return values;
  }

  const Codebook* upload_codebook() { return upload(std::span(&codebook(), 1)); }

  TileMemory for_tiles(int64_t tiles, int64_t most_values, int width, int sets) {
    const int64_t values = round_up(most_values, kBlock);
    return {allocate<std::byte>(2 * tiles * values * width), allocate<uint8_t>(tiles * values),
            allocate<uint8_t>(tiles * sets * values), static_cast<int>(values), sets};
  }

 private:
  Gpu& gpu_;
  std::vector<Buffer> buffers_;
};

}  // namespace

Range find_range(dev::Cuda& device, const Field& field, const Specials& specials) {
  const std::vector<Box> boxes = Tiling::of(field.shape).boxes();
  CallMemory call(device.gpu);
  auto* ranges = call.allocate<Range>(std::ssize(boxes));
  launch(device.gpu, field.width == 4 ? find_ranges<float> : find_ranges<double>, boxes.size(),
         kTileThreads, 0, field, call.upload<Box>(boxes), specials, ranges);
  Range whole;
  for (const Range& range : call.download(ranges, std::ssize(boxes))) whole = whole.with(range);
  return whole;
}

void encode_tiles(dev::Cuda& device, const Field& field, std::span<const Box> tiles,
                  const Goal& goal, const TileSink& sink) {
  const int64_t count = std::ssize(tiles);
  const int sets = 1 + goal.rungs;
  int64_t values = 0;
  for (const Box& box : tiles) values = std::max(values, box.shape.volume());
  CallMemory call(device.gpu);
  const TileMemory memory = call.for_tiles(count, values, field.width, sets);
  const int64_t room_bytes = count * sets * kStreams * stream_capacity(memory.values);
  const Box* boxes = call.upload(tiles);
  auto* plans = call.allocate<TilePlan>(count);
  auto* places = call.allocate<SetPlace>(count * sets);
  auto* packed_bytes = call.allocate<uint32_t>(1);
  auto* packed = call.allocate<uint8_t>(room_bytes);
  launch(device.gpu, field.width == 4 ? plan_tiles<float> : plan_tiles<double>, count, kTileThreads,
         0, field, boxes, goal, memory, plans);
  launch(device.gpu, field.width == 4 ? quantise_tiles<float> : quantise_tiles<double>, count,
         kTileThreads, 0, boxes, plans, memory);
  launch(device.gpu, encode_sets, dim3(count, sets), kSetThreads, 0, call.upload_codebook(), boxes,
         plans, memory, call.allocate<uint8_t>(room_bytes), places, packed_bytes, packed);

  const std::vector<TilePlan> made = call.download(plans, count);
  const std::vector<SetPlace> placed = call.download(places, count * sets);
  const std::vector<uint8_t> bytes = call.download(packed, call.download(packed_bytes, 1)[0]);
  for (int tile = 0; tile < count; ++tile) {
    std::vector<CodedStreams> streams(sets);
    for (int set = 0; set < sets; ++set) {
      const SetPlace& place = placed[tile * sets + set];
      const uint8_t* next = bytes.data() + place.begin;
      for (int i = 0; i < kStreams; next += place.sizes[i++])
        streams[set][i] = {next, place.sizes[i]};
    }
    sink(tile, made[tile], streams);
  }
}

bool decode_tiles(dev::Cuda& device, std::span<const StoredTile> tiles, const Field& field) {
  std::vector<StoredTile> moved(tiles.begin(), tiles.end());
  std::vector<StoredStreams*> sets;
  int64_t values = 0;
  int64_t bytes = sizeof(uint64_t);
  int layers = 0;
  for (StoredTile& tile : moved) {
    values = std::max(values, tile.box.shape.volume());
    layers = std::max(layers, tile.layers);
    for (int set = 0; set <= tile.layers; ++set) {
      if (!has_set(tile.plan, tile.layers, set)) continue;
      bytes += sets.emplace_back(&tile.streams[set])->ends[kQuarters];
    }
  }
  CallMemory call(device.gpu);
  auto* streams = call.allocate<uint8_t>(bytes);
  std::vector<uint8_t> gathered;
  gathered.reserve(bytes);
  for (StoredStreams* set : sets) {
    const uint8_t* on_host = std::exchange(set->data, streams + gathered.size());
    gathered.insert(gathered.end(), on_host, on_host + set->ends[kQuarters]);
  }
  device.upload(streams, std::as_bytes(std::span(gathered)));

  const TileMemory memory = call.for_tiles(std::ssize(tiles), values, field.width, 1 + layers);
  const StoredTile* stored = call.upload<StoredTile>(moved);
  auto* faults = call.allocate<uint32_t>(1);
  launch(device.gpu, decode_sets, dim3(tiles.size(), memory.sets), kWarp, 0, call.upload_codebook(),
         stored, memory, faults);
  launch(device.gpu, field.width == 4 ? restore_tiles<float> : restore_tiles<double>, tiles.size(),
         kTileThreads, 0, stored, memory, field, faults);
  return call.download(faults, 1)[0] == 0;
}

void download_field(dev::Cuda& device, const Field& from, const Field& to) {
  const Buffer packed = device.allocate(from.bytes());
  launch_copy(device.gpu, from, Field::packed(packed.as(), from.width, from.shape));
  device.download({to.data, static_cast<size_t>(to.bytes())}, packed.as());
}

void upload_field(dev::Cuda& device, const Field& from, const Field& to) {
  std::vector<std::byte> gathered(from.bytes());
  copy_field(from, Field::packed(gathered.data(), from.width, from.shape));
  const Buffer packed = device.allocate(from.bytes());
  device.upload(packed.as(), gathered);
  launch_copy(device.gpu, Field::packed(packed.as(), from.width, from.shape), to);
  device.synchronize();
}

}  // namespace tare::cuda
