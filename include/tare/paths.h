// Shortest paths between all pairs of a graph's vertices, or from some of them.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "tare/sparse.h"

namespace tare {

/// Both take 32 sources at once. Their sums of fractions may differ in the last bits.
enum class PathMethod : std::uint8_t {
  /// Counts the work of both on the graph itself, so every run and device chooses alike.
  kAuto,
  /// Eliminates vertices in METIS's nested dissection, and then needs one pass up the elimination
  /// tree and one down. It suits graphs with small separators, such as meshes and roads.
  kElimination,
  /// Relaxes all edges until nothing changes. It suits graphs whose paths have few edges.
  kRelaxation,
};

struct PathOptions {
  bool directed = true;
  bool unweighted = false;                           ///< Counts edges.
  std::optional<std::vector<std::int32_t>> sources;  ///< By default, every vertex.
  PathMethod method = PathMethod::kAuto;
  DeviceOptions device = {Device::kCpu};
  /// Is told of the sources that are done, and may throw to stop.
  std::function<void(std::int64_t done, std::int64_t total)> on_progress;
};

/// As in SciPy, for a source itself and for a vertex that it cannot reach.
constexpr std::int32_t kNoPredecessor = -9999;

/// The entry in row i and column j is an edge from i to j. Weights may be zero or negative, but a
/// negative cycle is refused with its vertices. `distances` is F64 or F32 [sources, vertices], and
/// `predecessors` has that shape or is null. Both are on the host. Returns the method that it used.
TARE_API PathMethod shortest_paths(const SparseMatrix& graph, const DenseRows& distances,
                                   std::int32_t* predecessors = nullptr,
                                   const PathOptions& options = {});

/// Throws, with both sizes, unless the host has so many bytes free for `what`.
TARE_API void require_host_memory(std::string_view what, double bytes);

}  // namespace tare
