#include "check/sparse_jobs.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/paths/sweep.h"
#include "sparse/paths/elimination.h"
#include "sparse/tensor/layout.h"

namespace tare {
namespace {

std::vector<double> floyd_warshall(const SparseMatrix::Entries& edges, size_t vertices) {
  std::vector<double> all(vertices * vertices, INFINITY);
  const auto lower = [&](size_t from, size_t to, double weight) {
    all[from * vertices + to] = std::min(all[from * vertices + to], weight);
  };
  for (size_t v = 0; v < vertices; ++v) lower(v, v, 0);
  for (size_t i = 0; i < edges.rows.size(); ++i)
    lower(edges.rows[i], edges.columns[i], edges.values[i]);
  for (size_t through = 0; through < vertices; ++through) {
    for (size_t i = 0; i < all.size(); ++i) {
      lower(i / vertices, i % vertices,
            all[i / vertices * vertices + through] + all[through * vertices + i % vertices]);
    }
  }
  return all;
}

template <class T>
SparseRig::Comparison swept(Rig& rig, const csr::Adjacency& incoming,
                            const csr::Adjacency* climbing, const std::vector<double>& right) {
  const int vertices = incoming.vertices();
  const auto arcs_of = [&](const csr::Adjacency& graph) {
    return paths::Arcs{rig.on_device(graph.starts), rig.on_device(graph.ends),
                       rig.on_device(std::vector<T>(graph.weights.begin(), graph.weights.end()))};
  };
  csr::Indices sources(size_t{2} * paths::kSources);
  for (size_t i = 0; i < sources.size(); ++i) sources[i] = static_cast<int32_t>(i * 7 % vertices);
  T* tiles = rig.on_device(std::vector<T>(sources.size() * vertices));
  kernels::sweep_paths(rig.device(),
                       {vertices, sizeof(T) == 4 ? DType::kF32 : DType::kF64, arcs_of(incoming),
                        climbing != nullptr ? arcs_of(*climbing) : paths::Arcs{}, vertices, 2,
                        rig.on_device(sources), tiles});
  SparseRig::Comparison comparison{climbing != nullptr ? "paths by elimination"
                                                       : "paths by relaxation"};
  for (size_t i = 0; const T distance : rig.from_device(tiles, sources.size() * vertices)) {
    const size_t row = i / paths::kSources;
    const double expected =
        right[size_t{1} * sources[row / vertices * paths::kSources + i++ % paths::kSources] *
                  vertices +
              row % vertices];
    comparison.found.push_back(distance == INFINITY ? -1 : distance);
    comparison.expected.push_back(expected == INFINITY ? -1 : expected);
  }
  return comparison;
}

}  // namespace

SparseRig::Comparisons compare_paths(Rig& rig, DType dtype, int vertices) {
  using enum csr::Direction;
  SparseMatrix::Entries edges;
  for (uint64_t i = 0; i < uint64_t{6} * vertices; i += 3) {
    edges.rows.push_back(static_cast<int32_t>(mix_bits(i) % vertices));
    edges.columns.push_back(static_cast<int32_t>(mix_bits(i + 1) % vertices));
    edges.values.push_back(static_cast<double>(mix_bits(i + 2) % 9));
  }
  csr::Indices places(vertices);
  std::iota(places.begin(), places.end(), 0);
  const auto elimination =
      paths::Elimination::analyse(adjacency_of(vertices, edges, kBoth), places, INT32_MAX);
  const auto [climbing, incoming] =
      elimination.value().factor(adjacency_of(vertices, edges, kFromRows));
  const std::vector<double> right = floyd_warshall(edges, vertices);
  const auto sweep = dtype == DType::kF32 ? swept<float> : swept<double>;
  return {sweep(rig, incoming, &climbing, right),
          sweep(rig, adjacency_of(vertices, edges, kFromColumns), nullptr, right)};
}

SparseRig::Comparisons compare_mttkrp(Rig& rig, const std::vector<int64_t>& shape, int entries,
                                      int width) {
  const size_t modes = shape.size();
  csr::Indices indices(entries * modes);
  for (size_t i = 0; i < indices.size(); ++i)
    indices[i] = static_cast<int32_t>(mix_bits(i) % shape[i % modes]);
  std::vector<float> values = random_values("values", 1, entries);
  const csr::Coordinates all =
      csr::read_coordinates(shape, {indices.data(), DType::kI32, std::ssize(indices)},
                            {values.data(), DType::kF32, entries}, SparseTensor::Repeats::kSum);
  csr::ModeLayout layout(all, 0);
  layout.place_on(rig.device());
  std::vector<std::vector<double>> factors;
  for (const int size : all.shape) {
    const std::vector<float> random = random_values(std::to_string(factors.size()), size, width);
    factors.emplace_back(random.begin(), random.end());
  }

  SparseRig::Comparisons both = {{"MTTKRP"}, {"MTTKRP of a model"}};
  for (auto& comparison : both) comparison.expected.resize(factors[0].size());
  for (size_t entry = 0; entry < all.values.size(); ++entry) {
    std::vector<double> terms(width, 1);
    for (const int mode : layout.others) {
      for (int r = 0; r < width; ++r)
        terms[r] *= factors[mode][all.of_mode[mode][entry] * width + r];
    }
    const int row = all.of_mode[0][entry] * width;
    const double predicted = std::inner_product(terms.begin(), terms.end(), &factors[0][row], 0.0);
    for (int r = 0; r < width; ++r) {
      both[0].expected[row + r] += all.values[entry] * terms[r];
      both[1].expected[row + r] += predicted * terms[r];
    }
  }

  csr::MttkrpCall call{layout.fibres,
                       layout.values,
                       {},
                       {rig.on_device(factors[0]), DType::kF64, all.shape[0], width, width}};
  for (size_t i = 0; i + 1 < modes; ++i) call.factors[i] = rig.on_device(factors[layout.others[i]]);
  double* predicted = rig.on_device(all.values);
  kernels::predict_entries(rig.device(), {call, call.out.row<double>(0), predicted});
  for (auto& comparison : both) {
    csr::mttkrp(rig.device(), call);
    std::ranges::copy(rig.from_device(call.out.row<double>(0), factors[0].size()),
                      std::back_inserter(comparison.found));
    call.values = {predicted, DType::kF64};
  }
  return both;
}

}  // namespace tare
