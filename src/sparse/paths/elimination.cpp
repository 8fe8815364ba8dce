#include "sparse/paths/elimination.h"

#include <algorithm>
#include <array>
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

template <size_t Count>
void lower(std::array<double, Count>& least, const std::array<double, Count>& links, double rest) {
#pragma GCC unroll 1  // Unrolled first, it would stay scalar.
  for (size_t i = 0; i < Count; ++i) {
    const double detour = links[i] + rest;
    least[i] = least[i] < detour ? least[i] : detour;
  }
}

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
// its earlier neighbours. Consecutive vertices share most of those, so a panel of them takes each
// neighbour at once, and the neighbours wait in the list of the next panel that needs them.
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

  constexpr int kPanel = 8;
  struct Panel {
    std::array<double, kPanel> up;
    std::array<double, kPanel> down;
  };
  Factors factors;
  std::vector<Panel> own(vertices);  // Of the arcs between the panel's vertices and each later one.
  Indices next_arc = starts_;
  Lists waiting(vertices);
  for (int first = 0; first < vertices; first += kPanel) {
    const int end = std::min(first + kPanel, vertices);
    const auto take_detours = [&](int through) {
      const int begin = next_arc[through];
      const int last = starts_[through + 1];
      Panel links;
      links.up.fill(INFINITY);
      links.down.fill(INFINITY);
      int& next = next_arc[through];
      for (; next < last && later_[next] < end; ++next) {
        links.up[later_[next] - first] = weights[next].up;
        links.down[later_[next] - first] = weights[next].down;
      }
      if (next < last) waiting.add(later_[next] / kPanel, through);
      if (next == begin) return;
      for (int arc = begin + 1; arc < last; ++arc) {
        const auto [up, down] = weights[arc];
        lower(own[later_[arc]].up, links.down, up);
        lower(own[later_[arc]].down, links.up, down);
      }
    };
    for (int v = first; v < end; ++v) {
      for (int arc = starts_[v]; arc < starts_[v + 1]; ++arc) {
        own[later_[arc]].up[v - first] = weights[arc].up;
        own[later_[arc]].down[v - first] = weights[arc].down;
      }
    }
    waiting.each(first / kPanel, take_detours);
    for (int v = first; v < end; ++v) {
      for (int arc = starts_[v]; arc < starts_[v + 1]; ++arc) {
        const Panel& found = own[later_[arc]];
        const auto [up, down] = weights[arc] = {found.up[v - first], found.down[v - first]};
        if (up < INFINITY) factors.climbing.add(later_[arc], up);
        if (down < INFINITY) factors.incoming.add(later_[arc], down);
      }
      factors.climbing.end_vertex();
      factors.incoming.end_vertex();
      take_detours(v);
    }
  }
  return factors;
}

}  // namespace tare::paths
