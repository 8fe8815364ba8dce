#include "tare/guest_matrix.h"

#include <set>
#include <thread>

#include "core/random_tensor.h"
#include "kernels/harness.h"

namespace tare {
namespace {

using Bits = std::vector<uint16_t>;
constexpr uint16_t kPoison = 0xffff;  // A NaN.

Bits random_bits(const std::string& name, int rows, int64_t columns) {
  Bits bits(rows * columns);
  random_tensor({name, DType::kBF16, {rows, columns}})
      .read(0, std::as_writable_bytes(std::span(bits)));
  return bits;
}

/// One thread fewer comes than was asked for, as OpenMP allows.
void short_team(int threads, const std::function<void(int)>& work) {
  std::vector<std::thread> team;
  for (int worker = 1; worker < threads; ++worker) team.emplace_back(work, worker);
  for (std::thread& thread : team) thread.join();
}

class Guests : public OnTarget {
 protected:
  /// Guests use the default stream here, which does not wait for the device's.
  template <class T>
  T* lend(const std::vector<T>& values) {
    T* memory = on_device(values);
    device().download({}, memory);
    return memory;
  }

  Bits read(const Bf16Rows& rows) {
    pack(Bits(1), 1, 1);  // Waits for the guests' stream.
    Bits bits(rows.count * rows.stride);
    device().download(std::as_writable_bytes(std::span(bits)), rows.data);
    return bits;
  }

  Bf16Rows poisoned(int count, int64_t stride) {
    return {lend(Bits(count * stride, kPoison)), count, stride};
  }

  GuestMatrix pack(const Bits& bits, int columns, int64_t stride) {
    const auto allocate = [this](int64_t bytes) {
      lent_bytes += bytes;
      return std::shared_ptr<void>(lend(std::vector<uint8_t>(bytes, 0xff)),
                                   [this, bytes](void*) { lent_bytes -= bytes; });
    };
    const Bf16Rows rows{lend(bits), static_cast<int>(bits.size() / stride), stride};
    return {device().kind(), rows, columns, allocate, executor};
  }

  Executor executor{3, short_team};
  int64_t lent_bytes = 0;
};

TEST_P(Guests, RowsComeBackBitForBitFromEachLayout) {
  constexpr int kRows = 93;
  constexpr int kColumns = 509;
  constexpr int64_t kStride = 515;
  Bits trained = random_bits("weights", kRows, kStride);
  trained[0] = 0x7f81;  // A signalling NaN.
  Bits pruned = trained;
  Bits noise = trained;
  for (size_t i = 1; i < trained.size(); ++i) {
    pruned[i] *= mix_bits(i) % 2;
    noise[i] = static_cast<uint16_t>(mix_bits(i));
  }
  std::set<std::string_view> formats;
  for (const Bits& bits : {trained, pruned, noise}) {
    const GuestMatrix matrix = pack(bits, kColumns, kStride);
    formats.insert(matrix.format());
    EXPECT_TRUE(lent_bytes <= matrix.bytes() && lent_bytes > matrix.bytes() * 9 / 10);
    const auto holds = [&](const Bf16Rows& out, int index, int row, int width) {
      const Bits found = read(out);
      return std::equal(&bits[row * kStride], &bits[row * kStride + kColumns],
                        &found[index * out.stride]) &&
             found[index * out.stride + width] == kPoison;
    };

    const Bf16Rows tail = poisoned(matrix.padded_rows() - 32, matrix.padded_columns() + 8);
    matrix.unpack(32, tail, executor);
    for (const int row : {32, 63, 64, kRows - 1}) {
      EXPECT_TRUE(holds(tail, row - 32, row, matrix.padded_columns()));
    }
    const std::vector<int32_t> ids{kRows - 1, 0, 41};
    const Bf16Rows picked = poisoned(3, kColumns + 2);
    matrix.gather(lend(ids), picked, executor);
    for (int i = 0; i < 3; ++i) EXPECT_TRUE(holds(picked, i, ids[i], kColumns));
  }
  EXPECT_EQ(formats.size(), on_gpu() ? 3 : 2);
  EXPECT_EQ(lent_bytes, 0);
}

TEST_P(Guests, ProductsAreRightForRaggedShapesAndAnyStride) {
  for (const auto& [rows, columns, batch] :
       std::vector<std::array<int, 3>>{{1, 1, 1}, {61, 250, 1}, {95, 576, 11}, {31, 63, 300}}) {
    const Bits weights = random_bits("weights", rows, columns);
    const Bits bias = batch == 1 ? Bits() : random_bits("bias", 1, rows);
    const GuestMatrix matrix = pack(weights, columns, columns);
    const int64_t stride = matrix.padded_columns() + 8;
    Bits x = random_bits("x", batch, stride);
    for (int64_t i = 0; i < std::ssize(x); ++i) {
      if (i % stride >= columns) x[i] = i % stride < matrix.padded_columns() ? 0 : kPoison;
    }
    const Bf16Rows out = poisoned(batch, rows + 1);
    matrix.multiply({lend(x), batch, stride}, bias.empty() ? nullptr : lend(bias), out, executor);

    const Bits bits = read(out);
    const auto value = [](uint16_t pattern) { return widen(BFloat16{pattern}); };
    std::vector<float> found;
    std::vector<double> expected;
    for (int64_t token = 0; token < batch; ++token) {
      EXPECT_EQ(bits[token * out.stride + rows], kPoison);
      for (int64_t row = 0; row < rows; ++row) {
        found.push_back(value(bits[token * out.stride + row]));
        expected.push_back(bias.empty() ? 0 : value(bias[row]));
        for (int i = 0; i < columns; ++i) {
          expected.back() += value(x[token * stride + i]) * value(weights[row * columns + i]);
        }
      }
    }
    EXPECT_TRUE(is_close(found, expected, 1.0 / 250));
  }
}

TEST_P(Guests, UntransposedProductsAreRightAndIndependentOfOtherRows) {
  for (const auto& [rows, columns, batch] : std::vector<std::array<int, 3>>{
           {1, 1, 1}, {333, 250, 3}, {95, 576, 21}, {31, 63, 300}, {40, 2100, 2}}) {
    const Bits weights = random_bits("weights", rows, columns);
    const GuestMatrix matrix = pack(weights, columns, columns);
    const int64_t stride = rows + 1;
    Bits x = random_bits("x", batch, stride);
    for (int64_t i = rows; i < std::ssize(x); i += stride) x[i] = kPoison;
    const Bf16Rows out = poisoned(batch, columns + 1);
    matrix.multiply_untransposed({lend(x), batch, stride}, out, executor);

    const Bits bits = read(out);
    const auto value = [](uint16_t pattern) { return widen(BFloat16{pattern}); };
    std::vector<float> found;
    std::vector<double> expected;
    for (int64_t token = 0; token < batch; ++token) {
      EXPECT_EQ(bits[token * out.stride + columns], kPoison);
      for (int64_t column = 0; column < columns; ++column) {
        found.push_back(value(bits[token * out.stride + column]));
        expected.push_back(0);
        for (int64_t i = 0; i < rows; ++i) {
          expected.back() += value(x[token * stride + i]) * value(weights[i * columns + column]);
        }
      }
    }
    EXPECT_TRUE(is_close(found, expected, 1.0 / 250));

    const Bf16Rows last = poisoned(1, out.stride);
    matrix.multiply_untransposed({lend(x) + (batch - 1) * stride, 1, stride}, last, {1});
    EXPECT_EQ(read(last), Bits(bits.end() - out.stride, bits.end()));
  }
}

TEST_P(Guests, WrongShapesAreRefused) {
  const GuestMatrix matrix = pack(random_bits("weights", 40, 64), 64, 64);
  EXPECT_THROW(matrix.multiply(poisoned(2, 56), nullptr, poisoned(2, 40), executor), Error);
  EXPECT_THROW(matrix.multiply(poisoned(2, 64), nullptr, poisoned(1, 40), executor), Error);
  EXPECT_THROW(matrix.multiply_untransposed(poisoned(2, 40), poisoned(2, 63), executor), Error);
  EXPECT_THROW(matrix.unpack(8, poisoned(32, 64), executor), Error);
  EXPECT_THROW(matrix.unpack(32, poisoned(64, 64), executor), Error);
  EXPECT_THROW(pack(Bits(64), 65, 64), Error);
  if (on_gpu()) {
    EXPECT_THROW(matrix.multiply(poisoned(2, 65), nullptr, poisoned(2, 40), executor), Error);
  } else {
    EXPECT_THROW(matrix.gather(lend(std::vector{40}), poisoned(1, 64), executor), Error);
  }
}

INSTANTIATE_TEST_SUITE_P(, Guests, testing::ValuesIn(all_targets()), name_of_target);

}  // namespace
}  // namespace tare
