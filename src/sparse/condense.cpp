#include "sparse/condense.h"

#include <algorithm>
#include <array>

namespace tare::csr {
namespace {

constexpr int kSide = Tile::kSide;
/// A column with more rows than this says little about any two of them, and is costly to follow.
constexpr int kMostFollowed = 256;

}  // namespace

// A window begins with a seed, and takes the rows that share the most columns with it. Those that
// just missed become later seeds, so the order sweeps through the graph.
Indices order_by_shared_columns(const Csr& a, const Csr& transpose) {
  Indices order;
  std::vector<bool> is_placed(a.rows);
  std::vector<bool> is_queued(a.rows);
  Indices seeds;
  Indices shared(a.rows);
  Indices near;
  const auto place = [&](int row) {
    order.push_back(row);
    is_placed[row] = true;
  };
  const auto meet_neighbours_of = [&](int row) {
    for (int entry = a.starts[row]; entry < a.starts[row + 1]; ++entry) {
      const int column = a.column(entry);
      if (transpose.size_in(column) > kMostFollowed) continue;
      for (int other = transpose.starts[column]; other < transpose.starts[column + 1]; ++other) {
        const int neighbour = transpose.column(other);
        if (!is_placed[neighbour] && shared[neighbour]++ == 0) near.push_back(neighbour);
      }
    }
  };
  size_t next_seed = 0;
  int next_row = 0;
  while (std::ssize(order) < a.rows) {
    const int seed = next_seed < seeds.size() ? seeds[next_seed++] : next_row++;
    if (is_placed[seed]) continue;
    place(seed);
    // Rows of few entries have few neighbours, and the window goes on to those of its other rows.
    size_t taken = 0;
    for (size_t met = order.size() - 1; met < order.size(); ++met) {
      meet_neighbours_of(order[met]);
      const size_t room = (kSide - order.size() % kSide) % kSide;
      const size_t end = std::min(taken + room, near.size());
      std::ranges::partial_sort(near.begin() + taken, near.begin() + end, near.end(),
                                std::greater(),
                                [&](int row) { return std::pair(shared[row], -row); });
      for (; taken < end; ++taken) place(near[taken]);
      if (order.size() % kSide == 0) break;
    }
    for (const int row : near) {
      if (!is_placed[row] && !is_queued[row]) seeds.push_back(row);
      is_queued[row] = true;
      shared[row] = 0;
    }
    near.clear();
  }
  return order;
}

std::optional<Condensed> condense(const Csr& a) {
  Condensed condensed{.starts = {0}};
  struct Entry {
    int column;
    int row;  ///< Within the window.
    double value;
  };
  std::vector<Entry> entries;
  bool are_ones = true;
  for (int top = 0; top < a.rows; top += kSide) {
    entries.clear();
    for (int place = top; place < std::min(top + kSide, a.rows); ++place) {
      for (int entry = a.starts[place]; entry < a.starts[place + 1]; ++entry) {
        entries.push_back({a.column(entry), place - top, a.values().at<double>(entry)});
      }
    }
    std::ranges::stable_sort(entries, {}, &Entry::column);
    for (auto next = entries.begin(); next != entries.end();) {
      Tile tile{.first_value = static_cast<int32_t>(condensed.values.size())};
      std::array<std::array<double, kSide>, kSide> dense{};
      for (int k = 0; k < kSide; ++k) {
        tile.columns[k] = next == entries.end() ? tile.columns[k - 1] : next->column;
        for (; next != entries.end() && next->column == tile.columns[k]; ++next) {
          // Repeats of opposite signs would hide the NaN that an infinity makes of them.
          if (dense[next->row][k] * next->value < 0) return std::nullopt;
          tile.masks[next->row] |= 1 << k;
          dense[next->row][k] += next->value;
        }
      }
      for (int row = 0; row < kSide; ++row) {
        tile.before[row] = condensed.values.size() - tile.first_value;
        for (int k = 0; k < kSide; ++k) {
          if ((tile.masks[row] >> k & 1) == 0) continue;
          const auto value = narrow<BFloat16>(static_cast<float>(dense[row][k]));
          if (widen(value) != dense[row][k]) return std::nullopt;
          condensed.values.push_back(value);
          are_ones = are_ones && dense[row][k] == 1;
        }
      }
      condensed.tiles.push_back(tile);
    }
    condensed.starts.push_back(static_cast<int32_t>(condensed.tiles.size()));
  }
  if (are_ones) condensed.values.clear();
  return condensed;
}

}  // namespace tare::csr
