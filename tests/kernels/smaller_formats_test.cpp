#include <cmath>

#include "core/random_tensor.h"
#include "formats/encodings.h"
#include "formats/random_matrix.h"
#include "kernels/harness.h"

namespace tare {
namespace {

using Kind = Encoding::Kind;
constexpr std::array kKinds = {Kind::kInt8, Kind::kInt4, Kind::kBinary};
constexpr auto kRaggedShapes =
    std::to_array<std::array<int, 2>>({{1, 1}, {3, 31}, {33, 65}, {64, 96}, {70, 577}});

std::vector<float> rounded_to_bf16(std::vector<float> values) {
  for (float& value : values) value = widen(narrow<BFloat16>(value));
  return values;
}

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
    const DeviceRows out(backend(), DType::kF32, static_cast<int>(rows.size()), info.columns);
    matrix.gather(on_device(rows), *out);
    const bool rounds = info.dtype == DType::kBF16;
    EXPECT_TRUE(out.download() == (on_gpu() && rounds ? rounded_to_bf16(expected) : expected));

    std::vector<std::byte> bytes(2 * weights.size());
    matrix.unpack(bytes);
    EXPECT_TRUE(read_floats(view_of("unpacked", info.dtype, {info.rows, info.columns}, bytes)) ==
                (rounds ? rounded_to_bf16(weights) : weights));
  }
};

TEST_P(SmallerFormats, CodesDecodeAsThePlainDecoderSays) {
  for (const Kind kind : kKinds) {
    for (const auto [rows, columns] : kRaggedShapes) {
      const TensorSource source = with_rows(random_encoded(kind, rows, columns), 1, 2);
      const auto matrix = backend().pack(source, Weights::kLossless);
      SCOPED_TRACE(testing::Message() << matrix->info().format << ' ' << rows << " x " << columns);
      expect_weights(*matrix, decode_rows(source));
    }
  }
}

TEST_P(SmallerFormats, ProductsOfCodesAreRightAndIndependentOfTheBatch) {
  for (const Kind kind : kKinds) {
    for (const auto [rows, columns] : kRaggedShapes) {
      const TensorSource source = with_rows(random_encoded(kind, rows, columns), 1, 2);
      const auto matrix = backend().pack(source, Weights::kLossless);
      SCOPED_TRACE(testing::Message() << matrix->info().format << ' ' << rows << " x " << columns);
      // Whole numbers that reach 127 in every group lose nothing on their way to bytes or to BF16.
      // The last row is all extremes, which would overflow a sum that was too narrow.
      std::vector<float> x(static_cast<size_t>(19) * columns, -127);
      for (size_t i = 0; i < x.size() - columns; ++i) {
        if (i % columns % kGroupColumns != 0) x[i] = static_cast<float>(mix_bits(i) % 255) - 127;
      }
      const std::vector<float> weights = decode_rows(source);
      const auto expected = product_of(on_gpu() ? rounded_to_bf16(weights) : weights, x, columns);
      const std::vector<float> all = multiply(*matrix, x);
      EXPECT_TRUE(is_close(all, expected, 1e-5));
      EXPECT_TRUE(is_close(multiply(*matrix, x, {.prompt_rows = 19}), expected, 1e-5));
      EXPECT_EQ(multiply(*matrix, std::span(x).last(columns)),
                std::vector(all.end() - rows, all.end()));
    }
  }
}

TEST_P(SmallerFormats, RoundingXCostsLittleAndHidesNoNaN) {
  const TensorSource source = random_encoded(Kind::kInt8, 40, 200);
  const auto matrix = backend().pack(source, Weights::kLossless);
  std::vector<float> x = random_values("x", 270, 200);
  std::fill_n(x.begin(), 64, 0.0F);
  EXPECT_TRUE(is_close(multiply(*matrix, x), product_of(decode_rows(source), x, 200), 1e-2));
  for (const float bad : {NAN, INFINITY}) {
    x[77] = bad;
    EXPECT_FALSE(std::isfinite(multiply(*matrix, std::span(x).first(200))[0]));
  }
}

TEST_P(SmallerFormats, SparseWeightsGiveTheProductsOfDenseOnes) {
  for (const DType dtype : {DType::kBF16, DType::kF16}) {
    for (const auto [rows, columns] : {std::array{1, 99}, {33, 65}, {250, 577}}) {
      SCOPED_TRACE(testing::Message() << name_of(dtype) << ' ' << rows << " x " << columns);
      const TensorSource whole = random_tensor({"weights", dtype, {rows, columns}});
      // Where there are rows enough, a strip of tiles is full, and the next is empty.
      const TensorSource source =
          with_rows(with_rows(pruned_at_random(whole, 0.7), 64, 96, whole), 96, 130);
      const auto sparse = backend().pack(source, Weights::kLossless);
      ASSERT_EQ(sparse->info().format, "sparse");
      expect_weights(*sparse, read_floats(source));
      const auto dense = backend().pack(source, Weights::kDense);
      for (const int batch : {1, 3, 20}) {
        const std::vector<float> x = random_values("x", batch, columns, dtype);
        const MatmulCall call{.prompt_rows = batch / 2};
        EXPECT_EQ(multiply(*sparse, x, call), multiply(*dense, x, call));
      }
    }
  }
}

TEST_P(SmallerFormats, OnlyPrunedMatricesThatMayLoseTheirZerosSignsAreSparse) {
  const TensorSource whole = random_tensor({"weights", DType::kBF16, {128, 512}});
  const auto info_of = [&](const TensorSource& source) {
    return backend().pack(source, Weights::kLossless)->info();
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
