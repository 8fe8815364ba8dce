#include "tare/paths.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "core/machine.h"
#include "kernels/paths/sweep.h"
#include "sparse/graph/metis.h"
#include "sparse/held.h"
#include "sparse/paths/elimination.h"
#include "sparse/paths/potentials.h"

namespace tare {
namespace paths {
namespace {

using csr::Adjacency;
using csr::Direction;
using csr::Indices;

/// One call of shortest_paths, on weights that are not negative. Distances are of type T.
template <class T>
class Search {
 public:
  Search(const SparseMatrix::Entries& edges, int vertices, Indices sources,
         const PathOptions& options)
      : options_(options),
        devices_(options.device),
        vertices_(vertices),
        sources_(std::move(sources)),
        outgoing_(adjacency_of(vertices, edges,
                               options.directed ? Direction::kFromRows : Direction::kBoth)),
        incoming_(options.directed ? adjacency_of(vertices, edges, Direction::kFromColumns)
                                   : outgoing_),
        places_(vertices) {
    std::iota(places_.begin(), places_.end(), 0);
    if (const std::optional<Elimination> elimination = choose_elimination(edges)) {
      places_ = elimination->places();
      auto [climbing, incoming] = elimination->factor(outgoing_);
      climbing_ = std::move(climbing);
      incoming_ = std::move(incoming);
    }
  }

  [[nodiscard]] PathMethod method() const {
    return climbing_ ? PathMethod::kElimination : PathMethod::kRelaxation;
  }

  void run(const std::vector<double>& potentials, const DenseRows& out, int32_t* predecessors) {
    // Sources that are near in the order climb through the same vertices.
    Indices rows(sources_.size());
    std::iota(rows.begin(), rows.end(), 0);
    std::ranges::stable_sort(rows, {}, [&](int row) { return places_[sources_[row]]; });
    Indices lanes(round_up(rows.size(), size_t{kSources}), places_[sources_[rows.back()]]);
    std::ranges::transform(rows, lanes.begin(), [&](int row) { return places_[sources_[row]]; });

    dev::Device& device = devices_.device();
    SweepCall call = call_on(device, lanes, vertices_);
    const int at_once = static_cast<int>(
        std::clamp<int64_t>((int64_t{1} << 30) / tile_bytes(), 1,
                            std::min<int64_t>(tiles(), device.is_gpu() ? 4096 : device.threads())));
    const Buffer computed = device.allocate(at_once * tile_bytes());
    const Buffer downloaded = device.is_gpu() ? device.allocate_pinned(computed.bytes()) : Buffer();
    call.tiles = computed.as();
    for (int first = 0; first < tiles();
         first += at_once, call.sources += int64_t{at_once} * kSources) {
      if (options_.on_progress) options_.on_progress(int64_t{first} * kSources, std::ssize(rows));
      call.tile_count = std::min(at_once, tiles() - first);
      kernels::sweep_paths(device, call);
      if (device.is_gpu())
        device.download({downloaded.as(), static_cast<size_t>(call.tile_count * tile_bytes())},
                        call.tiles);
      devices_.host().pool.run(call.tile_count, [&](int index, int) {
        const T* tile = (device.is_gpu() ? downloaded : computed).as<T>() +
                        int64_t{index} * kSources * vertices_;
        const auto rest = std::span(rows).subspan(size_t{kSources} * (first + index));
        const auto own = rest.first(std::min<size_t>(kSources, rest.size()));
        out.dtype == DType::kF64 ? write<double>(tile, own, potentials, out)
                                 : write<float>(tile, own, potentials, out);
        for (size_t lane = 0; predecessors != nullptr && lane < own.size(); ++lane) {
          trace(tile + lane, sources_[own[lane]], predecessors + int64_t{own[lane]} * vertices_);
        }
      });
    }
  }

 private:
  [[nodiscard]] int tiles() const {
    return static_cast<int>(ceil_div(std::ssize(sources_), int64_t{kSources}));
  }
  [[nodiscard]] int64_t tile_bytes() const { return int64_t{vertices_} * kSources * sizeof(T); }

  SweepCall call_on(dev::Device& device, const Indices& lanes, int most_sweeps) {
    const auto arcs_of = [&](const Adjacency& graph, std::vector<T>& weights) {
      weights.assign(graph.weights.begin(), graph.weights.end());
      return Arcs{held_.refer_to(device, graph.starts), held_.refer_to(device, graph.ends),
                  held_.refer_to(device, weights)};
    };
    return {.vertices = vertices_,
            .dtype = std::is_same_v<T, double> ? DType::kF64 : DType::kF32,
            .incoming = arcs_of(incoming_, incoming_weights_),
            .climbing = climbing_ ? arcs_of(*climbing_, climbing_weights_) : Arcs{},
            .most_sweeps = most_sweeps,
            .sources = held_.refer_to(device, lanes)};
  }

  /// Tries relaxation on a sample of the sources.
  bool converges_within(double sweeps) {
    Indices sample(kSources);
    for (size_t lane = 0; lane < kSources; ++lane)
      sample[lane] = sources_[lane * sources_.size() / kSources];
    SweepCall call =
        call_on(devices_.host(), sample, static_cast<int>(std::min<double>(sweeps, vertices_)));
    const Buffer tile = allocate_host(tile_bytes());
    int needed = 0;
    call.tile_count = 1;
    call.tiles = tile.as();
    call.sweeps = &needed;
    kernels::sweep_paths(devices_.host(), call);
    return needed < call.most_sweeps;
  }

  /// Costs are in sweeps of one tile over the graph's own arcs.
  std::optional<Elimination> choose_elimination(const SparseMatrix::Entries& edges) {
    constexpr double kOrdering = 150;
    constexpr double kTooFewToSave = 12;
    constexpr int64_t kMostFill = 256;  // For each arc.
    const bool is_forced = options_.method == PathMethod::kElimination;
    if (!is_forced && (options_.method == PathMethod::kRelaxation || !metis::is_installed() ||
                       converges_within(kTooFewToSave + kOrdering / tiles()))) {
      return std::nullopt;
    }
    const Adjacency undirected = adjacency_of(vertices_, edges, Direction::kBoth);
    const int64_t most_arcs =
        std::min(is_forced ? INT64_MAX : kMostFill * undirected.arcs(), int64_t{1} << 28);
    std::optional<Elimination> found =
        Elimination::analyse(undirected, metis::nested_dissection(undirected), most_arcs);
    if (!found && is_forced)
      fail("elimination would fill in more than {} arcs; use relaxation", most_arcs);
    if (!found) return found;
    const double arcs = 1.5 * found->arcs() + found->work() / 4 / tiles();
    if (!is_forced && converges_within(arcs / (incoming_.arcs() + vertices_))) return std::nullopt;
    require_host_memory("elimination", 56.0 * found->arcs());
    return found;
  }

  /// Turns the tile's columns into those rows of `out`, a few cache lines of each at a time.
  template <class Out>
  void write(const T* tile, std::span<const int32_t> rows, const std::vector<double>& potentials,
             const DenseRows& out) const {
    constexpr int kBlock = 128;
    for (int first = 0; first < vertices_; first += kBlock) {
      const int end = std::min(first + kBlock, vertices_);
      for (size_t lane = 0; lane < rows.size(); ++lane) {
        Out* to = static_cast<Out*>(out.data) + rows[lane] * out.stride;
        const auto distance = [&](int v) { return tile[int64_t{places_[v]} * kSources + lane]; };
        if (potentials.empty()) {
          for (int v = first; v < end; ++v) to[v] = static_cast<Out>(distance(v));
          continue;
        }
        const double own = potentials[sources_[rows[lane]]];
        for (int v = first; v < end; ++v)
          to[v] = static_cast<Out>(distance(v) + (potentials[v] - own));
      }
    }
  }

  /// Searches along the arcs that are tight, but for rounding. Unlike each vertex's best arc, that
  /// gives a tree even among weights of zero.
  void trace(const T* lane, int source, int32_t* predecessors) const {
    const double slack = 1 + (vertices_ + 2.0) * DBL_EPSILON;
    std::vector<double> limits(vertices_);  // Negative once a vertex has been reached.
    for (int v = 0; v < vertices_; ++v) limits[v] = lane[int64_t{places_[v]} * kSources] * slack;
    std::fill_n(predecessors, vertices_, kNoPredecessor);
    Indices reached = {source};
    limits[source] = -1;
    for (size_t next = 0; next < reached.size() && std::ssize(reached) < vertices_; ++next) {
      const int v = reached[next];
      const double own = lane[int64_t{places_[v]} * kSources];
      for (int arc = outgoing_.starts[v]; arc < outgoing_.starts[v + 1]; ++arc) {
        const int to = outgoing_.ends[arc];
        if (own + outgoing_.weights[arc] > limits[to] || outgoing_.weights[arc] == INFINITY)
          continue;
        limits[to] = -1;
        predecessors[to] = v;
        reached.push_back(to);
      }
    }
  }

  const PathOptions& options_;
  csr::JobDevices devices_;
  int vertices_;
  Indices sources_;
  Adjacency outgoing_;
  // As the kernel takes them, with vertices named by their places.
  Adjacency incoming_;
  std::optional<Adjacency> climbing_;
  Indices places_;
  std::vector<T> incoming_weights_;
  std::vector<T> climbing_weights_;
  csr::HeldArrays held_;
};

/// Whether F32 holds the length of every path that repeats no vertex.
bool are_small_integers(const std::vector<double>& weights, int vertices) {
  const auto fits = [&](double weight) {
    return weight == std::floor(weight) && weight * vertices <= 1 << 24;
  };
  return fits(1) && std::ranges::all_of(weights, fits);
}

}  // namespace
}  // namespace paths

void require_host_memory(std::string_view what, double bytes) {
  if (bytes < 1 << 26) return;  // Asking the system takes longer than such a job.
  if (const int64_t available = available_host_bytes(); bytes > static_cast<double>(available)) {
    fail("{} needs {:.1f} GB of memory, but {} is free", what, bytes / 1e9,
         describe_bytes(available));
  }
}

PathMethod shortest_paths(const SparseMatrix& graph, const DenseRows& distances,
                          int32_t* predecessors, const PathOptions& options) {
  SparseMatrix::Entries edges = csr::edges_of(graph);
  const int vertices = graph.rows();
  csr::Indices sources = options.sources.value_or(csr::Indices(vertices));
  if (!options.sources) std::iota(sources.begin(), sources.end(), 0);
  csr::checked_indices("source", {sources.data(), DType::kI32, std::ssize(sources)}, vertices);
  const bool is_float = distances.dtype == DType::kF64 || distances.dtype == DType::kF32;
  if (!is_float || distances.count != std::ssize(sources) || distances.width != vertices ||
      distances.stride < vertices) {
    fail("distances are {} [{}, {}]; expected F64 or F32 [{}, {}]", name_of(distances.dtype),
         distances.count, distances.width, sources.size(), vertices);
  }
  if (options.unweighted) edges.values.clear();
  const std::vector<double> potentials = paths::reweight(vertices, edges, options.directed);
  if (sources.empty()) return PathMethod::kRelaxation;
  const auto run = [&]<class T>(T) {
    paths::Search<T> search(edges, vertices, std::move(sources), options);
    search.run(potentials, distances, predecessors);
    return search.method();
  };
  return paths::are_small_integers(edges.values, vertices) ? run(float{}) : run(double{});
}

}  // namespace tare
