#include "llm/vision/tower.h"

#include <cmath>
#include <numeric>

#include "core/error.h"
#include "device/device_rows.h"
#include "llm/ops/token_batch.h"

namespace tare {
namespace {

/// Nothing reads a layer's keys and values after its attention, so all layers take turns in one
/// cache. The CPU multiplies in F32, and so leaves them unrounded.
struct OneCacheGraph : Graph {
  OneCacheGraph(const Graph& graph, const dev::Device& device) {
    for (Node node : graph.nodes()) {
      if (auto* write = node.op.as<op::CacheWrite>()) {
        write->layer = 0;
        node.results[0].dtype = device.operand_type(node.results[0].dtype);
      } else if (auto* attention = node.op.as<op::Attention>()) {
        attention->shares_cache = std::exchange(attention->layer, 0) > 0;
      }
      append(std::move(node));
    }
  }
};

/// The patches as one text, on the cache's first pages.
class PatchBatch : public TokenBatch {
 public:
  PatchBatch(dev::Device& device, const KvStore& store, Extent extent)
      : TokenBatch(store), device_(device) {
    size = extent;
    std::vector<int32_t> pages(pages_for(size.rows));
    std::iota(pages.begin(), pages.end(), 0);
    const int32_t* table = send(pages);
    std::vector<TokenPosition> all;
    std::vector<QueryTile> runs;
    for (int row = 0; row < size.rows; ++row) {
      all.push_back({table, row});
      if (row % kQueryTileTokens == 0) {
        runs.push_back({row, query_tile_length(row, size.rows - row, false)});
      }
    }
    places = send(all);
    last_places = send(std::vector(all.size(), all.back()));
    tiles = send(runs);
    tile_count = static_cast<int>(runs.size());
  }

 private:
  template <class T>
  const T* send(const std::vector<T>& values) {
    const auto bytes = std::as_bytes(std::span(values));
    const Buffer& buffer = buffers_.emplace_back(device_.allocate(std::ssize(bytes)));
    device_.upload(buffer.as(), bytes);
    return buffer.as<T>();
  }

  dev::Device& device_;
  std::vector<Buffer> buffers_;
};

/// Token by token, and within each row by row.
std::vector<Patch> patches_of(const Image& image, const Vision& vision) {
  const int merge = vision.merge;
  const int rows = image.height / vision.cell() * merge;
  const int columns = image.width / vision.cell() * merge;
  std::vector<Patch> patches;
  for (int top = 0; top < rows; top += merge) {
    for (int left = 0; left < columns; left += merge) {
      for (int i = 0; i < merge * merge; ++i) {
        patches.push_back({top + i / merge, left + i % merge, rows, columns});
      }
    }
  }
  return patches;
}

}  // namespace

Tower::Tower(dev::Device& device, const Vision& vision, Weights weights)
    : Tower(device, vision, OneCacheGraph(vision.graph, device), weights) {}

Tower::Tower(dev::Device& device, const Vision& vision, const Graph& graph, Weights weights)
    : device_(device),
      vision_(vision),
      kv_(device, graph),
      executable_(device, graph, {.weights = weights}),
      position_table_(read_floats(vision.position_table)) {}

std::vector<float> Tower::encode(const Image& image) {
  const std::vector<Patch> patches = patches_of(image, vision_);
  const auto count = static_cast<int>(patches.size());
  const Extent size{count, count, count / (vision_.merge * vision_.merge)};
  if (count > capacity_) {
    capacity_ = 0;  // Until there proves to be room.
    executable_.reserve(size.rows, size.outputs);
    if (kv_.layers() > 0) kv_.reserve(pages_for(count));
    capacity_ = count;
  }
  const PlanNodes& nodes = executable_.plan().nodes;
  for (int i = 0; i < std::ssize(nodes); ++i) {
    const auto* input = nodes[i].kernel.as<op::Input>();
    if (input == nullptr) continue;
    upload_rows(device_, executable_.rows({i}, size),
                input->index == Vision::kPixels      ? pixels_of(image, patches)
                : input->index == Vision::kPositions ? positions_of(patches)
                                                     : angles_of(patches));
  }
  const PatchBatch batch(device_, kv_, size);
  executable_.launch(batch);
  const Rows result = executable_.result(size);
  std::vector<float> features(static_cast<size_t>(result.count) * result.width);
  download_rows(device_, features, result);
  return features;
}

std::vector<float> Tower::pixels_of(const Image& image, std::span<const Patch> patches) const {
  const int64_t side = vision_.patch;
  const int64_t area = side * side;
  const int64_t frames = vision_.frames;
  const int64_t pixel_step = vision_.channels_last ? 3 : 1;
  const int64_t channel_step = vision_.channels_last ? 1 : frames * area;
  std::vector<float> values(patches.size() * 3 * frames * area);
  for (float* to = values.data(); const Patch& patch : patches) {
    for (int64_t y = 0; y < side; ++y) {
      const uint8_t* from =
          &image.pixels[3 * ((patch.row * side + y) * image.width + patch.column * side)];
      for (int64_t i = 0; i < 3 * side; ++i) {
        float* first = to + (y * side + i / 3) * pixel_step + i % 3 * channel_step;
        for (int64_t frame = 0; frame < frames; ++frame) {
          first[frame * area] = vision_.levels[i % 3][from[i]];
        }
      }
    }
    to += 3 * frames * area;
  }
  return values;
}

std::vector<float> Tower::positions_of(std::span<const Patch> patches) const {
  const size_t width = vision_.position_table.shape.back();
  std::vector<float> values(patches.size() * width);
  for (float* to = values.data(); const Patch& patch : patches) {
    for (const auto& [row, weight] : vision_.position_of(patch)) {
      const float* from = &position_table_[row * width];
      for (size_t i = 0; i < width; ++i) to[i] += weight * from[i];
    }
    to += width;
  }
  return values;
}

std::vector<float> Tower::angles_of(std::span<const Patch> patches) const {
  const size_t pairs = vision_.frequencies.size();
  std::vector<float> values(patches.size() * 4 * pairs);
  for (float* to = values.data(); const Patch& patch : patches) {
    for (size_t i = 0; i < 2 * pairs; ++i) {
      const auto place = static_cast<float>(i < pairs ? patch.row : patch.column);
      const float angle = place * vision_.frequencies[i % pairs];
      to[i] = std::cos(angle);
      to[2 * pairs + i] = std::sin(angle);
    }
    to += 4 * pairs;
  }
  return values;
}

}  // namespace tare
