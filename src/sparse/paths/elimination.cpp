#include "sparse/paths/elimination.h"

#include <algorithm>
#include <cmath>

namespace tare::paths {

using csr::Indices;

namespace {

/// Vertices, of which each is in the list of at most one other.
class Lists {
 public:
  explicit Lists(int vertices) : first_(vertices, -1), next_(vertices) {}

  void add(int owner, int v) { next_[v] = std::exchange(first_[owner], v); }

  /// `use` may add its vertex to another list.
  template <class Use>
  void each(int owner, const Use& use) {
    for (int v = first_[owner]; v >= 0;) use(std::exchange(v, next_[v]));
  }

 private:
  Indices first_;
  Indices next_;
};

}  // namespace

// A vertex's later neighbours are its own, and those of its children in the elimination tree.
std::optional<Elimination> Elimination::analyse(const csr::Adjacency& undirected, Indices places,
                                                int64_t most_arcs) {
  const int vertices = undirected.vertices();
  Indices order(vertices);
  for (int v = 0; v < vertices; ++v) order[places[v]] = v;
  Elimination found;
  Indices& later = found.later_;
  Indices seen_by(vertices, -1);
  Lists children(vertices);
  for (int v = 0; v < vertices; ++v) {
    const auto meet = [&](int other) {
      if (other > v && std::exchange(seen_by[other], v) != v) later.push_back(other);
    };
    for (int arc = undirected.starts[order[v]]; arc < undirected.starts[order[v] + 1]; ++arc)
      meet(places[undirected.ends[arc]]);
    children.each(v, [&](int child) {
      for (int arc = found.starts_[child]; arc < found.starts_[child + 1]; ++arc) meet(later[arc]);
    });
    if (std::ssize(later) > most_arcs) return std::nullopt;
    const auto own = later.begin() + found.arcs();
    std::sort(own, later.end());
    if (own != later.end()) children.add(*own, v);
    found.starts_.push_back(static_cast<int32_t>(later.size()));
  }
  found.places_ = std::move(places);
  return found;
}

double Elimination::work() const {
  double pairs = 0;
  for (size_t v = 1; v < starts_.size(); ++v) pairs += std::pow(starts_[v] - starts_[v - 1], 2);
  return pairs;
}

// Left-looking, as a sparse Cholesky factorisation may be: each vertex takes the detours through
// its earlier neighbours, and those wait in its list.
Elimination::Factors Elimination::factor(const csr::Adjacency& outgoing) const {
  struct Weights {
    double up = INFINITY;
    double down = INFINITY;
  };
  const int vertices = outgoing.vertices();
  std::vector<Weights> weights(later_.size());
  for (int v = 0; v < vertices; ++v) {
    for (int arc = outgoing.starts[v]; arc < outgoing.starts[v + 1]; ++arc) {
      const auto [low, high] = std::minmax({places_[v], places_[outgoing.ends[arc]]});
      const auto at =
          std::lower_bound(later_.begin() + starts_[low], later_.begin() + starts_[low + 1], high);
      Weights& both = weights[at - later_.begin()];
      (low == places_[v] ? both.up : both.down) = outgoing.weights[arc];
    }
  }

  Factors factors;
  std::vector<Weights> own(vertices);
  Indices next_arc = starts_;
  Lists waiting(vertices);
  const auto wait = [&](int v) {
    if (next_arc[v] < starts_[v + 1]) waiting.add(later_[next_arc[v]], v);
  };
  for (int v = 0; v < vertices; ++v) {
    for (int arc = starts_[v]; arc < starts_[v + 1]; ++arc) own[later_[arc]] = weights[arc];
    waiting.each(v, [&](int earlier) {
      const Weights link = weights[next_arc[earlier]++];
      for (int arc = next_arc[earlier]; arc < starts_[earlier + 1]; ++arc) {
        Weights& both = own[later_[arc]];
        both = {std::min(both.up, link.down + weights[arc].up),
                std::min(both.down, link.up + weights[arc].down)};
      }
      wait(earlier);
    });
    for (int arc = starts_[v]; arc < starts_[v + 1]; ++arc) {
      const auto [up, down] = weights[arc] = own[later_[arc]];
      if (up < INFINITY) factors.climbing.add(later_[arc], up);
      if (down < INFINITY) factors.incoming.add(later_[arc], down);
    }
    factors.climbing.end_vertex();
    factors.incoming.end_vertex();
    wait(v);
  }
  return factors;
}

}  // namespace tare::paths
