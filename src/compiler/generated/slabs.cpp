#include "compiler/generated/slabs.h"

#include "core/numeric.h"

namespace tare::gen {
namespace {

/// GuestMatrix decodes whole panels.
constexpr int64_t kDecodedRows = 32;

/// The least and the greatest address of a load, while the outermost loop is in [begin, end).
std::pair<int64_t, int64_t> address_range(const LoopNest& nest, const Affine& address,
                                          int64_t begin, int64_t end) {
  int64_t least = address.offset;
  int64_t most = address.offset;
  for (const auto& [term, factor] : address.terms) {
    if (!nest.loops.contains(term) || !nest.code[term].operands.empty()) return {0, INT64_MAX};
    const bool is_outermost = !nest.domain.empty() && term == nest.domain[0];
    const int64_t first = factor * (is_outermost ? begin : 0);
    const int64_t last = factor * ((is_outermost ? end : nest.loops.at(term).extent) - 1);
    least += std::min(first, last);
    most += std::max(first, last);
  }
  return {least, most};
}

/// The slab of these tiles of the outermost loop.
Slab slab_of(const std::vector<TensorNode>& nodes, const LoopNest& nest, const Loop& outermost,
             int64_t first_tile, int64_t end_tile) {
  const int64_t tasks_a_tile = nest.tasks() / ceil_div(outermost.extent, outermost.tile);
  Slab slab{first_tile * tasks_a_tile, (end_tile - first_tile) * tasks_a_tile};
  for (int buffer = 0; buffer < std::ssize(nest.buffers); ++buffer) {
    const TensorNode& node = nodes[nest.buffers[buffer].node];
    if (!node.is_packed()) continue;
    const int64_t rows = node.as<Input>()->packed_rows;
    int64_t first = rows - 1;
    int64_t last = 0;
    for (const Instruction& load : nest.code) {
      if (load.buffer != buffer) continue;
      const auto [least, most] =
          address_range(nest, load.affine, first_tile * outermost.tile,
                        std::min(end_tile * outermost.tile, outermost.extent));
      first = std::clamp<int64_t>(least / node.strides[0], 0, first);
      last = std::clamp<int64_t>(most / node.strides[0], last, rows - 1);
    }
    first -= first % kDecodedRows;
    const int64_t count = std::min(round_up(last + 1, kDecodedRows), rows) - first;
    slab.decoded.push_back({buffer, static_cast<int>(first), static_cast<int>(count), slab.bytes});
    slab.bytes += round_up(2 * count * node.strides[0], 256);
  }
  return slab;
}

}  // namespace

std::vector<Slab> cut_slabs(const std::vector<TensorNode>& nodes, const LoopNest& nest,
                            int64_t bytes) {
  const Loop outermost = nest.domain.empty() ? Loop{.tile = 1} : nest.loops.at(nest.domain[0]);
  const int64_t tiles = ceil_div(outermost.extent, outermost.tile);
  const Slab whole = slab_of(nodes, nest, outermost, 0, tiles);
  const int64_t step = ceil_div(tiles, whole.bytes / bytes + 1);
  std::vector<Slab> slabs;
  int64_t decoded = 0;
  for (int64_t tile = 0; tile < tiles; tile += step) {
    decoded +=
        slabs.emplace_back(slab_of(nodes, nest, outermost, tile, std::min(tile + step, tiles)))
            .bytes;
  }
  return 2 * decoded <= 3 * whole.bytes ? slabs : std::vector{whole};
}

}  // namespace tare::gen
