#include "codecs/array/writer.h"

namespace tare::array {
namespace {

constexpr double kLargestNumber = std::numeric_limits<double>::max();

/// The first layer covers ten of its steps on each side, which rounding may shrink by a fifth.
int rungs_for(double bound, double range) {
  int rungs = 1;
  for (; bound > 0 && rungs < kMaxRungs && 15 * bound < range; ++rungs) bound *= kRungRatio;
  return rungs;
}

}  // namespace

Writer::Writer(Workers& workers, Sink sink, Advance advance)
    : workers_(workers),
      sink_(std::move(sink)),
      advance_(std::move(advance)),
      written_(kPreamble.size()) {
  sink_(archive::bytes_in(std::as_bytes(std::span(kPreamble))));
}

void Writer::add(const Description& array, const Values& values, const Options& options) {
  absolute(options.bound, 0);  // A bad one is refused before any work.
  const Tiling tiling = Tiling::of(array.shape);
  const Tiling slabs = tiling.slabs(workers_.tiles_at_once(array.width()));
  Entry entry{.array = array, .tile = tiling.tile, .offsets = {written_}};
  Goal goal{.specials = {HUGE_VAL, options.fill_value.value_or(NAN)}};
  if (array.is_float()) {
    const Range range = survey(slabs, values, goal.specials);
    entry.range = range.is_empty() ? 0 : std::min(range.high - range.low + 0, kLargestNumber);
    entry.bound = goal.bound = absolute(options.bound, entry.range).value_or(0) + 0;
  }
  entry.rungs = goal.rungs = rungs_for(entry.bound, entry.range);
  for (int64_t index = 0; index < slabs.count(); ++index) {
    const Field slab = values(slabs.box(index));
    encode(entry, goal, slab);
    while (waiting_.size() >= kGroupTiles) write_group(entry);
    advance_(slab.bytes());
  }
  write_group(entry);
  entries_.push_back(std::move(entry));
}

int64_t Writer::finish() {
  const ByteVector index = format_index(entries_);
  sink_(index);
  return written_ + std::ssize(index);
}

/// Lowers the ceiling to any of the few largest magnitudes that is huge, and dwarfs the next one.
Range Writer::survey(const Tiling& slabs, const Values& values, Specials& specials) {
  constexpr int kMostFillValues = 3;
  constexpr double kHuge = 1e9;
  constexpr double kGap = 1e3;
  const auto range_below = [&](double ceiling) {
    Range range;
    for (int64_t index = 0; index < slabs.count(); ++index) {
      const Field slab = values(slabs.box(index)).in_memory_order();
      range = range.with(kernels::find_range(workers_.device(), slab, {ceiling, specials.fill}));
      advance_(0);
    }
    return range;
  };
  Range ordinary = range_below(specials.ceiling);
  double largest = ordinary.magnitude();
  for (int i = 0; i < kMostFillValues && largest >= kHuge; ++i) {
    const Range rest = range_below(largest);
    if (kGap * rest.magnitude() < largest) {
      specials.ceiling = largest;
      ordinary = rest;
    }
    largest = rest.magnitude();
  }
  return ordinary;
}

void Writer::encode(const Entry& entry, const Goal& goal, const Field& slab) {
  const std::vector<Box> boxes = Tiling{slab.shape, entry.tile}.boxes();
  std::vector<TileChunks> tiles(boxes.size());
  if (goal.bound > 0) {
    kernels::encode_tiles(
        workers_.device(), slab, boxes, goal, [&](int index, const TilePlan& plan, auto streams) {
          if (plan.is_exact) return;
          tiles[index] = format_tile(entry, boxes[index].tile_shape(), plan, streams);
        });
  }
  workers_.pool().run(static_cast<int>(tiles.size()), [&](int index, int worker) {
    if (!tiles[index].empty()) return;
    tiles[index] = workers_.encode_exact(entry, slab.part(boxes[index]), worker);
  });
  std::ranges::move(tiles, std::back_inserter(waiting_));
}

void Writer::write_group(Entry& entry) {
  const auto end = waiting_.begin() + std::min<int64_t>(std::ssize(waiting_), kGroupTiles);
  for (int rung = 0; rung < entry.rungs; ++rung) {
    for (auto tile = waiting_.begin(); tile != end; ++tile) {
      sink_((*tile)[rung]);
      entry.offsets.push_back(written_ += std::ssize((*tile)[rung]));
    }
  }
  waiting_.erase(waiting_.begin(), end);
}

std::vector<std::byte> compress(const View& values, const Options& options) {
  Workers workers(values.device, options, field_of(values).bytes());
  return compress(workers, values, options);
}

std::vector<std::byte> compress(Workers& workers, const View& values, const Options& options) {
  const Field field = field_of(values);
  std::vector<std::byte> stored;
  stored.reserve(std::min<int64_t>(field.bytes() / 3, 1 << 30));  // What stays untouched is free.
  Writer writer(workers, [&](ConstBytes bytes) {
    const auto* first = reinterpret_cast<const std::byte*>(bytes.data());
    stored.insert(stored.end(), first, first + bytes.size());
  });
  writer.add(
      describe(values), [&](const Box& box) { return field.part(box); }, options);
  writer.finish();
  return stored;
}

}  // namespace tare::array
