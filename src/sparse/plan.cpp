#include "sparse/plan.h"

#include <algorithm>

#include "sparse/condense.h"

namespace tare::csr {
namespace {

/// The longest that a piece may be. It depends on the matrix and the kind of device alone, and so
/// do sums. As it grows with the matrix, the slots of partial results stay few.
int longest_piece(const dev::Device& device, int entries) {
  return device.is_gpu() ? std::max(32, entries >> 15) : std::max(1024, entries >> 10);
}

/// Where part `part` of `parts` about equal ones begins.
int boundary(int begin, int size, int part, int parts) {
  return begin + static_cast<int>(int64_t{size} * part / parts);
}

/// Neighbouring pieces of a warp and of a block should end together.
template <class AnyPiece>
void sort_neighbours(std::vector<AnyPiece>& pieces) {
  constexpr size_t kNeighbours = 1024;
  for (size_t first = 0; first < pieces.size(); first += kNeighbours) {
    const auto some =
        std::span(pieces).subspan(first, std::min(kNeighbours, pieces.size() - first));
    std::ranges::stable_sort(some, {},
                             [](const AnyPiece& piece) { return piece.begin - piece.end; });
  }
}

}  // namespace

Plan::Plan(dev::Device& device, const Csr& a, bool with_tiles) {
  const int longest = longest_piece(device, a.entries());
  pieces_.reserve(a.rows + a.entries() / longest);
  int slots = 0;
  for (int place = 0; place < a.rows; ++place) {
    const int row = a.row_in(place);
    const int begin = a.starts[place];
    const int size = a.size_in(place);
    if (size <= longest) {
      pieces_.push_back({row, begin, begin + size, -1, true});
      continue;
    }
    const int parts = 1 + (size - 1) / longest;
    cut_rows_.push_back({row, slots, parts, size});
    for (int part = 0; part < parts; ++part) {
      pieces_.push_back({row, boundary(begin, size, part, parts),
                         boundary(begin, size, part + 1, parts), slots++, part == 0});
    }
  }
  if (device.is_gpu()) sort_neighbours(pieces_);
  pattern = {arrays.refer_to(device, pieces_),
             static_cast<int>(pieces_.size()),
             arrays.refer_to(device, cut_rows_),
             static_cast<int>(cut_rows_.size()),
             slots,
             arrays.refer_to(device, a.wide_columns),
             arrays.refer_to(device, a.narrow_columns),
             arrays.refer_to(device, a.positions)};
  values = a.doubles.empty() ? Values{arrays.refer_to(device, a.floats), DType::kF32}
                             : Values{arrays.refer_to(device, a.doubles), DType::kF64};
  if (!device.is_gpu()) return;
  pieces_ = std::vector<Piece>();
  if (with_tiles) add_tiles(device, a);
}

void Plan::add_tiles(dev::Device& device, const Csr& a) {
  constexpr int kSide = Tile::kSide;
  const std::optional<Condensed> condensed = condense(a);
  if (!condensed) return;
  const int windows = ceil_div(a.rows, kSide);
  const int longest = std::max(8, condensed->starts.back() >> 13);
  Indices rows(int64_t{windows} * kSide, -1);
  for (int place = 0; place < a.rows; ++place) rows[place] = a.row_in(place);
  std::vector<TilePiece> pieces;
  std::vector<CutRow> cut_rows;
  int slots = 0;
  for (int window = 0; window < windows; ++window) {
    const int begin = condensed->starts[window];
    const int size = condensed->starts[window + 1] - begin;
    const int parts = std::max(1, ceil_div(size, longest));
    for (int part = 0; part < parts; ++part) {
      pieces.push_back({window, boundary(begin, size, part, parts),
                        boundary(begin, size, part + 1, parts), parts > 1 ? slots + part : -1,
                        parts});
    }
    for (int place = window * kSide; parts > 1 && place < std::min((window + 1) * kSide, a.rows);
         ++place) {
      cut_rows.push_back({rows[place], slots, parts, a.size_in(place)});
      slots += parts;
    }
  }
  sort_neighbours(pieces);
  tiled = {{arrays.refer_to(device, condensed->tiles), arrays.refer_to(device, condensed->values),
            arrays.refer_to(device, rows), arrays.refer_to(device, pieces),
            static_cast<int>(pieces.size())},
           {.cut_rows = arrays.refer_to(device, cut_rows),
            .cut_row_count = static_cast<int>(cut_rows.size()),
            .slots = slots}};
}

}  // namespace tare::csr
