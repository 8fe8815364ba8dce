#include <cmath>
#include <numeric>
#include <random>

#include "check/sparse_jobs.h"
#include "kernels/harness.h"
#include "sparse/condense.h"
#include "support/errors.h"
#include "tare/paths.h"
#include "tare/sparse_tensor.h"

namespace tare {
namespace {

class Sparse : public OnTarget {
 protected:
  /// Its heavy row is cut into pieces.
  SparseRig rig_of(SparseRig::Shape shape) {
    shape.heavy = on_gpu() ? 70 : 1100;
    return {std::shared_ptr<dev::Device>(std::shared_ptr<void>(), &device()), shape};
  }

  static void expect_right(const SparseRig& rig, const SparseRig::Comparisons& comparisons) {
    for (const auto& [what, found, expected] : comparisons) {
      EXPECT_TRUE(is_close(found, expected, rig.tolerance())) << what;
    }
  }
};

INSTANTIATE_TEST_SUITE_P(On, Sparse, testing::ValuesIn(all_targets()), name_of_target);

constexpr DType kFeatureTypes[] = {DType::kF32, DType::kBF16, DType::kF64};

TEST_P(Sparse, ProductsOfAnyWidthMatchDoubles) {
  for (const DType dtype : kFeatureTypes) {
    for (const int width : {1, 7, 16, 72, 509}) {
      SCOPED_TRACE(testing::Message() << name_of(dtype) << " " << width);
      SparseRig rig =
          rig_of({.dtype = dtype, .has_values = width % 2 == 1, .is_reordered = width == 7});
      ASSERT_GT(rig.plan().pattern.cut_row_count, 0);
      expect_right(rig, rig.products(width));
    }
  }
}

TEST_P(Sparse, ColumnsPastSixteenBitsAreHeldWide) {
  SparseRig rig = rig_of({.columns = on_gpu() ? 37 : 70'000});
  EXPECT_EQ(rig.plan().pattern.wide_columns != nullptr, !on_gpu());
  expect_right(rig, rig.products(3));
}

TEST_P(Sparse, AttentionAndItsGradientsMatchDoubles) {
  for (const DType dtype : kFeatureTypes) {
    for (const auto [heads, keys, values] : {std::array{1, 16, 120}, {9, 3, 5}, {2, 0, 8}}) {
      SCOPED_TRACE(testing::Message() << name_of(dtype) << " " << heads);
      SparseRig rig = rig_of({.dtype = dtype, .is_reordered = heads == 2});
      expect_right(rig, rig.attention(heads, keys, values));
    }
  }
}

TEST_P(Sparse, TilesGiveTheSumsOfRowsAndKeepANanToItsOwn) {
  for (const bool is_plain : {false, true}) {
    SparseRig rig = rig_of({DType::kBF16, 40, 300, 0, !is_plain, is_plain, true});
    ASSERT_EQ(rig.plan().tiled.has_value(), on_gpu());
    expect_right(rig, {rig.products(is_plain ? 72 : 13).front()});
  }
  SparseRig rig = rig_of({.dtype = DType::kBF16, .columns = 9, .has_tiles = true});
  auto [what, found, expected] = rig.sums_with_nan(24);
  int nans = 0;
  for (size_t i = 0; i < found.size(); ++i) {
    ASSERT_EQ(std::isnan(found[i]), std::isnan(expected[i])) << i;
    if (std::isnan(found[i])) expected[i] = found[i] = 0, ++nans;
  }
  EXPECT_TRUE(nans > 0 && nans < 16) << nans;
  EXPECT_TRUE(is_close(found, expected, rig.tolerance()));
}

TEST_P(Sparse, AWindowOfManyTilesIsCut) {
  if (!on_gpu()) return;
  SparseRig rig({std::shared_ptr<void>(), &device()},
                {DType::kBF16, 21, 400, 250, false, false, true});
  ASSERT_GT(rig.plan().tiled.value().cuts.cut_row_count, 0);
  expect_right(rig, {rig.products(8).front()});
}

TEST_P(Sparse, ThePublicMatrixMultipliesOnEitherDevice) {
  std::vector<int64_t> rows = {2, 0, 2, 2};
  std::vector<int32_t> columns = {1, 1, 0, 1};
  std::vector<double> values = {1, 2, 3, 4};
  SparseMatrix a =
      SparseMatrix::from_coo(3, 2, {rows.data(), DType::kI64, 4}, {columns.data(), DType::kI32, 4},
                             {values.data(), DType::kF64, 4}, {.tiles = SparseTiles::kIfFaster});
  EXPECT_EQ(a.list_entries().values, (std::vector<double>{5, 2, 3}));
  if (on_gpu()) {
    a = a.on_gpu(
        [&](int64_t bytes) {
          return std::shared_ptr<void>(on_device(std::vector<char>(bytes)), [](void*) {});
        },
        {});
  }
  const DenseRows x{on_device(std::vector<float>{1, 10}), DType::kF32, 2, 1};
  const DenseRows out{on_device(std::vector<float>(3)), DType::kF32, 3, 1};
  device().synchronize();
  const Executor executor =
      on_gpu() ? Executor{.stream = static_cast<dev::Cuda&>(device()).gpu.stream.get()}
               : own_threads(2);
  a.multiply(x, out, executor);
  a.transposed().multiply(out, x, executor);
  EXPECT_EQ(from_device(static_cast<float*>(out.data), 3), (std::vector<float>{20, 0, 53}));
  EXPECT_EQ(from_device(static_cast<float*>(x.data), 2), (std::vector<float>{159, 305}));
  EXPECT_TRUE(
      fails_with([&] { a.multiply(out, x, executor); }, {"x is F32 [3, 1]; expected F32 [2, 1]"}));
}

TEST_P(Sparse, BothMethodsFindFloydAndWarshallsPaths) {
  SparseRig rig = rig_of({});
  for (const DType dtype : {DType::kF32, DType::kF64})
    expect_right(rig, compare_paths(rig, dtype, 61));
}

TEST_P(Sparse, MttkrpMatchesItsDefinitionInEveryLayout) {
  SparseRig rig = rig_of({});
  const std::vector<std::vector<int64_t>> shapes = {
      {2, 90, 80}, {5, 3, 400}, {3, 2, 70'000}, {40, 6, 5, 4, 3}, {2, 3, 2, 300}};
  for (const auto& shape : shapes)
    expect_right(rig, compare_mttkrp(rig, shape, 3000, shape[1] % 2 == 0 ? 8 : 24));
}

TEST_P(Sparse, WholeJobsRunOnEitherDevice) {
  const DeviceOptions options{on_gpu() ? Device::kCuda : Device::kCpu, 2};
  constexpr int kNodes = 70;
  csr::Indices ring(kNodes + 1);
  std::iota(ring.begin(), ring.end() - 1, 0);
  const auto graph = SparseMatrix::from_coo(kNodes, kNodes, {ring.data(), DType::kI32, kNodes},
                                            {&ring[1], DType::kI32, kNodes});
  for (const PathMethod method : {PathMethod::kElimination, PathMethod::kRelaxation}) {
    std::vector<double> distances(size_t{kNodes} * kNodes);
    shortest_paths(graph, {distances.data(), DType::kF64, kNodes, kNodes}, nullptr,
                   {.method = method, .device = options});
    for (int i = 0; i < kNodes * kNodes; ++i)
      ASSERT_EQ(distances[i], (i % kNodes - i / kNodes + kNodes) % kNodes);
  }

  // All entries but the last of (1, 2) x (1, 3) x (1, 5).
  csr::Indices indices = {0, 0, 0, 0, 0, 1, 0, 1, 0, 0, 1, 1, 1, 0, 0, 1, 0, 1, 1, 1, 0, 1, 1, 1};
  std::vector<float> values = {1, 5, 3, 15, 2, 10, 6};
  const SparseTensor tensor(std::vector<int64_t>{2, 2, 2}, {indices.data(), DType::kI32, 21},
                            {values.data(), DType::kF32, 7}, SparseTensor::Repeats::kSum, options);
  const CpModel model =
      tensor.complete({.rank = 1, .max_iterations = 60, .tolerance = 1e-7, .regularization = 1e-6});
  EXPECT_NEAR(model.predict({&indices[21], DType::kI32, 3})[0], 30, 0.1);
}

TEST(SparseTiles, ReorderingFindsShuffledCommunities) {
  constexpr int kNodes = 1024;
  csr::Indices labels(kNodes);
  std::iota(labels.begin(), labels.end(), 0);
  std::ranges::shuffle(labels, std::mt19937(1));
  csr::Indices rows;
  csr::Indices columns;
  for (int entry = 0; entry < 20 * kNodes; ++entry) {
    const int node = entry / 20;
    rows.push_back(labels[node]);
    columns.push_back(labels[node / 32 * 32 + mix_bits(entry) % 32]);
  }
  const csr::Csr a =
      csr::from_coordinates(kNodes, kNodes, {rows.data(), DType::kI32, std::ssize(rows)},
                            {columns.data(), DType::kI32, std::ssize(rows)}, {}, true);
  csr::Indices order = order_by_shared_columns(a, transpose_of(a));
  EXPECT_LT(4 * condense(with_order(a, order))->tiles.size(), condense(a)->tiles.size());
  std::ranges::sort(order);
  std::ranges::sort(labels);
  EXPECT_EQ(order, labels);
}

}  // namespace
}  // namespace tare
