// How the CPU's threads share a pattern's pieces.
#pragma once

#include <algorithm>
#include <span>

#include "device/cpu.h"
#include "kernels/sparse/pattern.h"

namespace tare::csr {

/// Calls task(pieces, worker) for consecutive pieces, in runs that have about as many entries each.
/// `width` values are gathered for an entry.
template <class Task>
void run_balanced(dev::Cpu& cpu, const Pattern& a, int width, const Task& task) {
  constexpr int kTaskValues = 1 << 19;
  constexpr int kMostTaskEntries = 1 << 14;
  constexpr int kEntriesForPiece = 2;  // What it costs to begin and to store one.
  if (a.piece_count == 0) return;
  const std::span all(a.pieces, a.piece_count);
  const auto cost_before = [&](const Piece& piece) {
    return piece.begin + kEntriesForPiece * (&piece - a.pieces);
  };
  const int64_t total = cost_before(all.back()) + 1;
  const int64_t each = std::clamp(kTaskValues / std::max(width, 1), 64, kMostTaskEntries);
  const auto first_of = [&](int index) {
    return std::ranges::lower_bound(all, index * each, {}, cost_before);
  };
  cpu.pool.run(static_cast<int>(ceil_div(total, each)), [&](int index, int worker) {
    const std::span<const Piece> pieces(first_of(index), first_of(index + 1));
    if (!pieces.empty()) task(pieces, worker);
  });
}

}  // namespace tare::csr
