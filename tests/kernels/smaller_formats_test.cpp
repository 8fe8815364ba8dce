#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "core/random_tensor.h"
#include "kernels/harness.h"
#include "layouts/binary/format.h"
#include "layouts/codebook/format.h"
#include "layouts/encodings.h"
#include "layouts/ggml/format.h"
#include "layouts/integer/format.h"
#include "layouts/scaled/format.h"
#include "layouts/sparse/prune.h"

namespace tare {
namespace {

constexpr auto kRaggedShapes =
    std::to_array<std::array<int, 2>>({{1, 1}, {3, 31}, {33, 65}, {64, 96}, {70, 577}});

/// The source with the bytes of some rows set to zero, or left as `dense` has them.
TensorSource with_rows(TensorSource source, int first, int end,
                       const std::optional<TensorSource>& dense = {}) {
  const int64_t row_bytes = source.bytes() / source.shape[0];
  source.read = [=, read = source.read](int64_t offset, std::span<std::byte> into) {
    read(offset, into);
    for (int64_t at = 0; at < std::ssize(into); at += row_bytes) {
      if ((offset + at) / row_bytes < first || (offset + at) / row_bytes >= end) continue;
      std::ranges::fill(into.subspan(at, row_bytes), std::byte{0});
      if (dense) dense->read(offset + at, into.subspan(at, row_bytes));
    }
  };
  return source;
}

/// Tare's own codes at every ragged shape, and each of ggml's types at one. Row 1 is zeros.
std::vector<TensorSource> coded_matrices() {
  std::vector<TensorSource> matrices;
  const auto add = [&](std::string_view kind, int rows, int columns) {
    matrices.push_back(with_rows(find_format(kind)->random(rows, columns), 1, 2));
  };
  for (const std::string_view kind : {formats::kInt8, formats::kInt4, formats::kBinary}) {
    for (const auto [rows, columns] : kRaggedShapes) add(kind, rows, columns);
  }
  for (const ggml::Type& type : ggml::kTypes) add(type.name, 37, 3 * type.block_columns);
  return matrices;
}

class SmallerFormats : public OnTarget {
 protected:
  /// Checks the weights through the fast decoder and through the plain one.
  void expect_weights(const PackedMatrix& matrix, const std::vector<float>& weights) {
    const PackedMatrix::Info info = matrix.info();
    std::vector<int32_t> rows;
    std::vector<float> expected;
    for (int row = 0; row < info.rows; row += on_gpu() ? 7 : 1) {
      rows.push_back(row);
      expected.insert(expected.end(), &weights[row * info.columns],
                      &weights[row * info.columns] + info.columns);
    }
    const DeviceRows out(device(), DType::kF32, static_cast<int>(rows.size()), info.columns);
    matrix.gather(on_device(rows), *out);
    EXPECT_TRUE(out.download() == (on_gpu() ? rounded_to(info.dtype, expected) : expected));

    std::vector<std::byte> bytes(bytes_of(info.dtype) * weights.size());
    matrix.unpack(bytes);
    EXPECT_TRUE(read_floats(view_of("unpacked", info.dtype, {info.rows, info.columns}, bytes)) ==
                rounded_to(info.dtype, weights));
  }
};

TEST_P(SmallerFormats, CodesDecodeAsThePlainDecoderSays) {
  for (const TensorSource& source : coded_matrices()) {
    const auto matrix = kernels::pack(device(), source, Weights::kLossless);
    SCOPED_TRACE(testing::Message() << matrix->info().format << ' ' << source.shape[1]);
    expect_weights(*matrix, decode_rows(source));
  }
}

TEST_P(SmallerFormats, ProductsOfCodesAreRightAndIndependentOfTheBatch) {
  for (const TensorSource& source : coded_matrices()) {
    const auto matrix = kernels::pack(device(), source, Weights::kLossless);
    const int rows = matrix->info().rows;
    const int columns = matrix->info().columns;
    SCOPED_TRACE(testing::Message() << matrix->info().format << ' ' << rows << " x " << columns);
    // Whole numbers that reach 127 in every group lose nothing on their way to bytes or to BF16.
    // The last row is all extremes, which would overflow a sum that was too narrow.
    std::vector<float> x(static_cast<size_t>(19) * columns, -127);
    for (size_t i = 0; i < x.size() - columns; ++i) {
      if (i % columns % kGroupColumns != 0) x[i] = static_cast<float>(mix_bits(i) % 255) - 127;
    }
    const std::vector<float> weights = decode_rows(source);
    const auto expected =
        product_of(on_gpu() ? rounded_to(DType::kBF16, weights) : weights, x, columns);
    const std::vector<float> all = multiply(*matrix, x);
    EXPECT_TRUE(is_close(all, expected, 1e-5));
    EXPECT_TRUE(is_close(multiply(*matrix, x, {.prefill_rows = 19}), expected, 1e-5));
    // Each of these ends in a tile of another size.
    for (const int64_t count : {1, 2, 3, 4, 5}) {
      EXPECT_EQ(multiply(*matrix, std::span(x).last(count * columns)),
                std::vector(all.end() - count * rows, all.end()));
    }
  }
}

TEST_P(SmallerFormats, BlocksAreHeldAtAboutTheirOwnSize) {
  for (const ggml::Type& type : ggml::kTypes) {
    const TensorSource source = find_format(type.name)->random(64, 512);
    const PackedMatrix::Info info = kernels::pack(device(), source, Weights::kLossless)->info();
    EXPECT_EQ(info.format, type.name);
    EXPECT_LE(info.bytes, source.bytes() * (on_gpu() ? 110 : 100) / 100) << type.name;
  }
}

TEST_P(SmallerFormats, RoundingXCostsLittleAndHidesNoNaN) {
  const TensorSource source = find_format(formats::kInt8)->random(40, 200);
  const auto matrix = kernels::pack(device(), source, Weights::kLossless);
  std::vector<float> x = random_values("x", 270, 200);
  std::fill_n(x.begin(), 64, 0.0F);
  EXPECT_TRUE(is_close(multiply(*matrix, x), product_of(decode_rows(source), x, 200), 1e-2));
  for (const float bad : {NAN, INFINITY}) {
    x[77] = bad;
    EXPECT_FALSE(std::isfinite(multiply(*matrix, std::span(x).first(200))[0]));
  }
}

/// Each scaled kind in both types, with every sort of scale, group and order.
std::vector<TensorSource> scaled_matrices() {
  using enum DType;
  struct Case {
    std::string_view kind;
    DType dtype;
    int rows;
    int columns;
    Encoding::Scaling scaling;
    bool is_shuffled = false;
  };
  std::vector<TensorSource> matrices;
  for (Case each : std::vector<Case>{{formats::kScaledInt4, kF16, 70, 577, {128, kF16, true}},
                                     {formats::kScaledInt4, kBF16, 33, 200, {32, kF16, true}, true},
                                     {formats::kScaledInt4, kF16, 9, 600, {256, kF16, true}},
                                     {formats::kScaledInt4, kBF16, 1, 1, {32, kBF16, false}},
                                     {formats::kScaledInt8, kF16, 33, 300, {96, kF32, true}, true},
                                     {formats::kScaledInt8, kBF16, 64, 160, {64, kBF16, true}},
                                     {formats::kScaledInt8, kF16, 40, 330, {352, kF16, true}, true},
                                     {formats::kScaledInt8, kBF16, 3, 65, {96, kF32, false}},
                                     {formats::kFp8, kBF16, 70, 577, {128, kF32}},
                                     {formats::kFp8, kBF16, 34, 400, {416, kF32}},
                                     {formats::kFp8, kBF16, 33, 90, {96, kBF16}},
                                     {formats::kFp8, kBF16, 5, 64, {32, kF16}}}) {
    std::vector<int32_t>& order = each.scaling.order;
    order.resize(each.is_shuffled ? each.columns : 0);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, std::mt19937(1));
    matrices.push_back(random_scaled(scaled_encoding(each.kind, each.columns, each.scaling),
                                     each.dtype, each.rows, each.columns));
  }
  return matrices;
}

TEST_P(SmallerFormats, ScaledCodesDecodeAsThePlainDecoderSays) {
  for (TensorSource source : scaled_matrices()) {
    source.encoding.scaling.order.clear();
    const auto matrix = kernels::pack(device(), source, Weights::kLossless);
    SCOPED_TRACE(testing::Message() << matrix->info().format << ' ' << source.shape[1]);
    expect_weights(*matrix, decode_rows(source));
  }
}

TEST_P(SmallerFormats, ScaledWeightsAreNeverRoundedAndProductsAreIndependentOfTheBatch) {
  for (const TensorSource& source : scaled_matrices()) {
    const auto matrix = kernels::pack(device(), source, Weights::kLossless);
    const int rows = matrix->info().rows;
    const int columns = matrix->info().columns;
    SCOPED_TRACE(testing::Message() << matrix->info().format << ' ' << rows << " x " << columns);
    // Signs lose nothing on their way to integers, and would overflow a sum that was too narrow.
    std::vector<float> x(static_cast<size_t>(19) * columns, -1);
    for (size_t i = 0; i < x.size() - columns; ++i) x[i] = static_cast<float>(mix_bits(i) % 3) - 1;
    const std::vector<float> weights = decode_rows(source);
    const std::vector<float> all = multiply(*matrix, x, {.prefill_rows = 19});
    EXPECT_TRUE(is_close(all, product_of(weights, x, columns), 2e-6));
    for (const int row : {0, 18}) {
      EXPECT_EQ(
          multiply(*matrix, std::span(x).subspan(static_cast<size_t>(row) * columns, columns)),
          std::vector(&all[row * rows], &all[row * rows] + rows));
    }

    x = random_values("x", 9, columns, source.dtype);
    EXPECT_TRUE(is_close(multiply(*matrix, x), product_of(weights, x, columns), 5e-5));
    x[0] = NAN;
    EXPECT_TRUE(std::isnan(multiply(*matrix, std::span(x).first(columns))[0]));
  }
}

TEST_P(SmallerFormats, EveryNumberOfRowsGivesAScaledProductTheSameBits) {
  for (const TensorSource& source : scaled_matrices()) {
    const auto matrix = kernels::pack(device(), source, Weights::kLossless);
    const PackedMatrix::Info info = matrix->info();
    const std::vector<float> x = random_values("x", 35, info.columns, source.dtype);
    const std::vector<float> all = multiply(*matrix, x);
    for (size_t count = 1; count <= (on_gpu() ? 1 : 9); ++count) {
      EXPECT_EQ(multiply(*matrix, std::span(x).last(count * info.columns)),
                std::vector(all.end() - static_cast<ptrdiff_t>(count * info.rows), all.end()))
          << info.format << ", " << count << " rows of " << info.columns;
    }
  }
}

TEST_P(SmallerFormats, TheLargestScaledCodesDoNotOverflowTheirSums) {
  constexpr int kColumns = 512;
  for (const std::string_view kind : {formats::kScaledInt4, formats::kScaledInt8}) {
    const Encoding encoding = scaled_encoding(kind, kColumns, {kColumns, DType::kF32});
    TensorSource source = random_scaled(encoding, DType::kBF16, 32, kColumns);
    source.read = [read = source.read, row = ScaledRow(encoding, kColumns)](
                      int64_t offset, std::span<std::byte> into) {
      read(offset, into);
      for (int64_t at = 0; at < std::ssize(into); at += row.bytes) {
        std::fill_n(&into[at], row.scales, std::byte{0xff});
      }
    };
    const auto matrix = kernels::pack(device(), source, Weights::kLossless);
    for (const size_t count : {1, 2}) {
      const std::vector<float> x(count * kColumns, -1);
      EXPECT_TRUE(
          is_close(multiply(*matrix, x), product_of(decode_rows(source), x, kColumns), 2e-6));
    }
  }
}

TEST_P(SmallerFormats, CodebooksDecodeExactlyAndTheirProductsAreIndependentOfTheBatch) {
  for (const codebook::Type* type : codebook::kTypes) {
    for (const auto [rows, columns] : {std::array{1, 16}, {70, 208}}) {
      SCOPED_TRACE(testing::Message() << type->name << ' ' << rows << " x " << columns);
      const TensorSource source = with_rows(find_format(type->name)->random(rows, columns), 1, 2);
      const auto matrix = kernels::pack(device(), source, Weights::kLossless);
      std::vector<float> weights = decode_rows(source);
      expect_weights(*matrix, weights);
      if (on_gpu() && !type->has_run_scales) weights = rounded_to(DType::kBF16, weights);

      // Signs lose nothing on their way to integers. Only NF4's levels do, and only on the CPU.
      std::vector<float> x(static_cast<size_t>(19) * columns);
      for (size_t i = 0; i < x.size(); ++i) x[i] = static_cast<float>(mix_bits(i) % 3) - 1;
      const std::vector<float> all = multiply(*matrix, x, {.prefill_rows = 19});
      const double tolerance = type == &codebook::kNf4 && !on_gpu() ? 5e-5 : 2e-6;
      EXPECT_TRUE(is_close(all, product_of(weights, x, columns), tolerance));
      EXPECT_EQ(multiply(*matrix, std::span(x).last(columns)),
                std::vector(all.end() - rows, all.end()));

      x = random_values("x", 9, columns, source.dtype);
      EXPECT_TRUE(is_close(multiply(*matrix, x), product_of(weights, x, columns), 2e-4));
      for (const float bad : {NAN, INFINITY}) {
        x[3] = bad;
        EXPECT_FALSE(std::isfinite(multiply(*matrix, std::span(x).first(columns))[0]));
      }
    }
  }
}

TEST_P(SmallerFormats, TheLargestLevelsOfACodebookOverflowNoSum) {
  std::vector<uint32_t> row(codebook::row_words(64), 0xffffffff);
  row.front() = row.back() = bit_cast<uint32_t>(1.0F);
  TensorSource source = view_of("ones", DType::kU8, {40}, std::as_bytes(std::span(row)));
  source = {"ones", DType::kBF16, {1, 64}, source.read, codebook::encoding_of(codebook::kNf4, 64)};
  const auto matrix = kernels::pack(device(), source, Weights::kLossless);
  for (const int count : {1, 2, 3, 64}) {
    std::vector<float> x(64);
    std::fill_n(x.begin(), count, -3.0F);
    EXPECT_NEAR(multiply(*matrix, x)[0], -3.0 * count, 1e-4) << count;
  }
}

TEST_P(SmallerFormats, ANormComesBeforeTheOrderOfTheColumns) {
  const TensorSource source = scaled_matrices()[1];
  const auto matrix = kernels::pack(device(), source, Weights::kLossless);
  const PackedMatrix::Info info = matrix->info();
  std::vector<float> weights = random_values("norm", 1, info.columns);
  const RowNorm norm{on_device(weights), 1e-5F};
  const DeviceRows x(device(), DType::kF32, random_values("x", 3, info.columns), info.columns);
  const DeviceRows normalised(device(), device().operand_type(source.dtype), 3, info.columns);
  const NormRopeCall call{.x = *x,
                          .group_size = info.columns,
                          .norm_weights = norm.weights,
                          .epsilon = norm.epsilon,
                          .out = *normalised};
  kernels::norm_rope(device(), {&call, 1});
  const DeviceRows out(device(), DType::kF32, 3, info.rows);
  matrix->multiply({.x = *x, .result = IntoRows{*out}, .norm = norm});
  EXPECT_EQ(out.download(), multiply(*matrix, normalised.download()));
}

TEST_P(SmallerFormats, SparseWeightsGiveTheProductsOfDenseOnes) {
  for (const DType dtype : {DType::kBF16, DType::kF16}) {
    for (const auto [rows, columns] : {std::array{1, 99}, {33, 65}, {250, 577}}) {
      SCOPED_TRACE(testing::Message() << name_of(dtype) << ' ' << rows << " x " << columns);
      const TensorSource whole = random_tensor({"weights", dtype, {rows, columns}});
      // Where there are rows enough, a strip of tiles is full, and the next is empty.
      const TensorSource source =
          with_rows(with_rows(pruned_at_random(whole, 0.7), 64, 96, whole), 96, 130);
      const auto sparse = kernels::pack(device(), source, Weights::kLossless);
      ASSERT_EQ(sparse->info().format, "sparse");
      expect_weights(*sparse, read_floats(source));
      const auto dense = kernels::pack(device(), source, Weights::kDense);
      for (const int batch : {1, 3, 20}) {
        const std::vector<float> x = random_values("x", batch, columns, dtype);
        const MatmulArguments call{.prefill_rows = batch / 2};
        EXPECT_EQ(multiply(*sparse, x, call), multiply(*dense, x, call));
      }
    }
  }
}

TEST_P(SmallerFormats, OnlyPrunedMatricesThatMayLoseTheirZerosSignsAreSparse) {
  const TensorSource whole = random_tensor({"weights", DType::kBF16, {128, 512}});
  const auto info_of = [&](const TensorSource& source) {
    return kernels::pack(device(), source, Weights::kLossless)->info();
  };
  EXPECT_NE(info_of(pruned_at_random(whole, 0.3)).format, "sparse");
  EXPECT_LT(info_of(pruned_at_random(whole, 0.7)).bytes, whole.elements() * 6 / 8);
  TensorSource exact = pruned_at_random(whole, 0.7);
  exact.zeros_are_alike = false;
  EXPECT_NE(info_of(exact).format, "sparse");
}

INSTANTIATE_TEST_SUITE_P(, SmallerFormats, testing::ValuesIn(all_targets()), name_of_target);

}  // namespace
}  // namespace tare
