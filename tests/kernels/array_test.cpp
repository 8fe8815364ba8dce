#include "tare/array.h"

#include <cmath>
#include <numeric>
#include <random>

#include "kernels/harness.h"
#include "support/errors.h"

namespace tare::array {
namespace {

using Shape = std::vector<int64_t>;

int64_t volume(const Shape& shape) {
  return std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

template <class T>
bool has_same_bits(const std::vector<T>& a, const std::vector<T>& b) {
  return std::ranges::equal(std::as_bytes(std::span(a)), std::as_bytes(std::span(b)));
}

template <class T>
constexpr DType kTypeOf = sizeof(T) == 4 ? DType::kF32 : DType::kF64;

/// Waves along each axis, with noise and cliffs, at a random scale and offset. Some have holes.
template <class T>
std::vector<T> random_field(const Shape& shape, std::mt19937& random) {
  std::uniform_real_distribution<double> unit;
  const double scale = std::pow(10, 8 * unit(random) - 4);
  const double offset = random() % 2 == 0 ? 0 : 300 * unit(random);
  const double noise = std::pow(10, -6 * unit(random));
  const bool has_holes = random() % 2 == 0;
  const std::array<T, 4> specials = {NAN, -INFINITY, 1e35, -std::numeric_limits<T>::quiet_NaN()};
  std::vector<T> values(volume(shape));
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    double wave = 0;
    for (int64_t rest = i, axis = std::ssize(shape) - 1; axis >= 0; rest /= shape[axis--]) {
      wave += std::sin(static_cast<double>(rest % shape[axis]) / static_cast<double>(3 + axis));
    }
    values[i] = scale * (offset + wave + noise * unit(random) + (random() % 200 == 0 ? 5 : 0));
    if (has_holes && (wave > 0.9 || random() % 50 == 0)) values[i] = specials[i / 40 % 4];
  }
  return values;
}

class Arrays : public OnTarget {
 protected:
  template <class T>
  std::vector<std::byte> stored(const std::vector<T>& values, const Shape& shape,
                                const Options& options, const Shape& strides = {}) {
    const Buffer memory = device().allocate(std::ssize(values) * sizeof(T));
    device().upload(memory.as(), std::as_bytes(std::span(values)));
    device().synchronize();
    return compress({memory.as(), kTypeOf<T>, shape, strides, device().kind()}, options);
  }

  template <class T>
  std::vector<T> read(Reader& reader, const Shape& shape, const Bound& bound = {},
                      const Shape& origin = {}) {
    std::vector<T> values(volume(shape));
    const Buffer memory = device().allocate(std::ssize(values) * sizeof(T));
    device().synchronize();
    reader.read(0, {memory.as(), kTypeOf<T>, shape, {}, device().kind()}, origin, {bound});
    device().download(std::as_writable_bytes(std::span(values)), memory.as());
    return values;
  }

  /// Runs `work` on SSSE3 or NEON, with which every other target must agree.
  template <class Work>
  auto on_baseline(const Work& work) {
    hwy::SetSupportedTargetsForTest(HWY_ARCH_X86 ? HWY_SSSE3 : 0);
    auto result = work();
    hwy::SetSupportedTargetsForTest(GetParam().simd);
    return result;
  }

  template <class T>
  void check(std::vector<T> values, const Shape& shape, const Bound& bound) {
    const std::vector<std::byte> bytes = stored(values, shape, {bound});
    ASSERT_TRUE(bytes == on_baseline([&] {
                  return compress({values.data(), kTypeOf<T>, shape}, {bound, {}, 1});
                }));
    Reader reader(bytes);
    for (const Precision& precision : reader.arrays()[0].precisions) {
      const std::vector<T> found = read<T>(reader, shape, {precision.abs_error});
      const auto is_close = [&](T a, T b) {
        const bool is_special = !(std::abs(a) < 1e30);
        return is_special ? has_same_bits<T>({a}, {b})
                          : std::abs(static_cast<long double>(a) - b) <= precision.abs_error;
      };
      ASSERT_TRUE(std::ranges::equal(values, found, is_close)) << precision.abs_error;
      ASSERT_TRUE(has_same_bits(
          found, on_baseline([&] {
            std::vector<T> plain(values.size());
            reader.read(0, {plain.data(), kTypeOf<T>, shape}, {}, {{precision.abs_error}});
            return plain;
          })));
    }
  }
};

TEST_P(Arrays, HoldEveryBoundWithTheSameBytesOnEveryTarget) {
  std::mt19937 random(22);
  for (int turn = 0; turn < (on_gpu() ? 24 : 120); ++turn) {
    Shape shape(1 + turn % 4);
    const int longest = std::array{3000, 80, 20, 9}[turn % 4];
    for (int64_t& length : shape) length = 1 + static_cast<int64_t>(random() % longest);
    const bool is_wide = turn % 3 == 0;
    const double share = std::pow(10, -0.1 * static_cast<double>(random() % (is_wide ? 160 : 80)));
    SCOPED_TRACE(testing::Message() << testing::PrintToString(shape) << " within " << share);
    if (is_wide) check(random_field<double>(shape, random), shape, {.rel_error = share});
    if (!is_wide) check(random_field<float>(shape, random), shape, {.rel_error = share});
  }
}

TEST_P(Arrays, ReadARegionOfSeveralTilesAsTheyReadTheWhole) {
  std::mt19937 random(3);
  const Shape shape = {530, 270};
  const std::vector<float> values = random_field<float>(shape, random);
  // Without a bound, the tiles are exact.
  for (const Bound& bound : {Bound{.rel_error = 0.01}, Bound{}}) {
    const std::vector<std::byte> bytes = stored(values, shape, {bound});
    Reader reader(bytes);
    std::vector<float> whole(values.size());
    Reader(bytes).read(0, {whole.data(), DType::kF32, shape});
    read<float>(reader, {3, 5}, {}, {7, 11});
    EXPECT_LT(reader.bytes_read(), 0.7 * bytes.size());
    std::vector<float> expected;
    for (int row = 100; row < 500; ++row) {
      expected.insert(expected.end(), &whole[row * 270 + 9], &whole[row * 270 + 260]);
    }
    EXPECT_TRUE(has_same_bits(read<float>(reader, {400, 251}, {}, {100, 9}), expected));
    EXPECT_EQ(has_same_bits(whole, values), !bound.rel_error);
  }
}

TEST_P(Arrays, GiveTheSameBytesForAnyStrides) {
  std::mt19937 random(4);
  const std::vector<double> values = random_field<double>({30, 41}, random);
  std::vector<double> transposed(values.size());
  for (int i = 0; i < 30 * 41; ++i) transposed[i % 41 * 30 + i / 41] = values[i];
  for (const Bound& bound : {Bound{.rel_error = 1e-3}, Bound{}}) {
    EXPECT_TRUE(stored(transposed, {30, 41}, {bound}, {1, 30}) ==
                stored(values, {30, 41}, {bound}));
  }
}

TEST_P(Arrays, KeepATileOfManyKindsOfNanExactly) {
  std::vector<float> values(100);
  std::iota(values.begin(), values.end(), 0.5F);
  for (uint32_t kind = 1; kind <= 16; ++kind) {
    values[5 * kind] = bit_cast<float>(0x7f800000 + kind);
    if (kind >= 15) check(values, {100}, {3.0});
  }
}

TEST_P(Arrays, KeepAPlateauAtTheEndOfTheRangeExactly) {
  std::vector<float> values(2000);
  for (int i = 0; i < 2000; ++i) values[i] = std::max(std::sin(0.2F * i), 0.0F);
  check(values, {40, 50}, {1e-3});
  const std::vector<std::byte> bytes = stored(values, {40, 50}, {{1e-3}});
  Reader reader(bytes);
  EXPECT_GE(std::ranges::count(read<float>(reader, {40, 50}, {0.1}), 0),
            std::ranges::count(values, 0));
}

TEST_P(Arrays, RefuseTheInvalidGoldenStreams) {
  for (const char* name : {"short-stream", "unlisted-special"}) {
    Reader reader(std::filesystem::path(TARE_GOLDEN) / "arrays/invalid" /
                  (name + std::string(".tare")));
    EXPECT_TRUE(fails_with([&] { read<float>(reader, reader.arrays()[0].shape); }, {"streams"}));
  }
}

INSTANTIATE_TEST_SUITE_P(Kernels, Arrays, testing::ValuesIn(all_targets()), name_of_target);

}  // namespace
}  // namespace tare::array
