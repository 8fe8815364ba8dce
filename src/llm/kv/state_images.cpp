#include "llm/kv/state_images.h"

#include <cstring>

namespace tare {

StateConverter::StateConverter(dev::Device& device, const StateStore& store) : store_(store) {
  for (const DeltaShape& shape : store.shapes()) {
    shapes_.push_back(
        {shape.value_heads, shape.key_size, shape.value_size, shape.taps - 1, shape.channels()});
    std::vector<uint16_t>& indices = indices_.emplace_back();
    for (int row = 0; row < shape.key_size; ++row) {
      for (int column = 0; column < shape.value_size; ++column) {
        indices.push_back(kernels::index_in_state(device, shape, row, column));
      }
    }
  }
}

template <class Visit>
void StateConverter::for_each_float(int tokens, const Visit& visit) const {
  size_t image = 0;
  size_t plain = 0;
  for (size_t layer = 0; layer < shapes_.size(); ++layer) {
    const DeltaShape& shape = store_.shapes()[layer];
    const std::vector<uint16_t>& indices = indices_[layer];
    const int rows = shapes_[layer].window;
    const size_t window = plain + 4 * indices.size() * shape.value_heads;
    // Of the heads that share a query and a key, only the first is sure to have them, so it is
    // last.
    for (int head = shape.value_heads - 1; head >= 0; --head) {
      const size_t own = image + size_t{4} * head * shape.head_size();
      const size_t matrix = plain + 4 * indices.size() * head;
      for (size_t i = 0; i < indices.size(); ++i)
        visit(own + size_t{4} * indices[i], matrix + 4 * i);
      for (int row = 0; row < rows; ++row) {
        for (int part = DeltaShape::kQuery; part <= DeltaShape::kValue; ++part) {
          const size_t in_ring = shape.index_in_ring(part, tokens - rows + row);
          const size_t in_window = row * shape.channels() + shape.channel(part, head);
          for (int i = 0; i < shape.size(part); ++i) {
            visit(own + 4 * (in_ring + i), window + 4 * (in_window + i));
          }
        }
      }
    }
    image += shape.state_bytes();
    plain += shapes_[layer].bytes();
  }
}

void StateConverter::to_plain(std::span<const std::byte> image, int tokens,
                              prefix::Bytes plain) const {
  for_each_float(tokens, [=](size_t from, size_t to) { std::memcpy(&plain[to], &image[from], 4); });
}

void StateConverter::from_plain(prefix::ConstBytes plain, int tokens,
                                std::span<std::byte> image) const {
  for_each_float(tokens, [=](size_t to, size_t from) { std::memcpy(&image[to], &plain[from], 4); });
}

}  // namespace tare
