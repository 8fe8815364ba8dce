// The CPU's kernels take and give F32, so BF16 rows pass through floats, piece by piece.
#include "kernels/matmul/bf16_rows.h"

#include <algorithm>
#include <cstring>

#include "core/error.h"

namespace tare::cpu {
namespace {

constexpr int kPieceRows = 256;
constexpr int kSkew = 16;  // Keeps rows out of each other's sets of the cache.

class FloatRows {
 public:
  FloatRows(int count, int width)
      : rows_{nullptr, DType::kF32, count, width, round_up(width, kRowAlignment) + kSkew},
        memory_(new float[count * rows_.stride]) {
    rows_.data = memory_.get();
  }

  [[nodiscard]] const Rows& operator*() const { return rows_; }

 private:
  Rows rows_;
  std::unique_ptr<float[]> memory_;
};

/// Rows are few enough for one thread until they have so many values.
template <class Task>
void for_each_row(ThreadPool& pool, const Rows& rows, const Task& task) {
  const int step = ceil_div(32768, rows.width);
  pool.run(ceil_div(rows.count, step), [&](int index, int) {
    for (int row = index * step; row < std::min(rows.count, (index + 1) * step); ++row) task(row);
  });
}

constexpr auto kWiden = [](BFloat16 value) { return widen(value); };

/// compute(first row, floats) makes each piece of `out`.
template <class Compute, class Narrow>
void fill(ThreadPool& pool, const Rows& out, const Compute& compute, const Narrow& narrowed) {
  const FloatRows memory(std::min(out.count, kPieceRows), out.width);
  for (int first = 0; first < out.count; first += kPieceRows) {
    const Rows floats = (*memory).slice(0, std::min(kPieceRows, out.count - first));
    compute(first, floats);
    for_each_row(pool, floats, [&](int row) {
      std::transform(floats.row(row), floats.row(row) + out.width, out.row<BFloat16>(first + row),
                     narrowed);
    });
  }
}

/// multiply(operand, product) makes each piece of `out` from that of `x`, both in floats.
template <class Multiply>
void multiply_pieces(ThreadPool& pool, const Rows& x, const Rows& out, const Multiply& multiply) {
  const FloatRows operands(std::min(x.count, kPieceRows), x.width);
  const auto product = [&](int first, const Rows& floats) {
    const Rows operand = (*operands).slice(0, floats.count);
    for_each_row(pool, operand, [&](int row) {
      const BFloat16* from = x.row<BFloat16>(first + row);
      float* end = std::transform(from, from + x.width, operand.row(row), kWiden);
      std::fill(end, operand.row(row + 1), 0.0F);
    });
    multiply(operand, floats);
  };
  fill(pool, out, product, [](float value) { return narrow<BFloat16>(value); });
}

}  // namespace

std::unique_ptr<PackedMatrix> pack_bf16(dev::Cpu& device, const Rows& weights) {
  const size_t row_bytes = weights.width * sizeof(BFloat16);
  const auto read = [&](int64_t offset, std::span<std::byte> into) {
    auto row = static_cast<int>(offset / row_bytes);
    for (size_t done = 0; done < into.size(); done += row_bytes) {
      std::memcpy(&into[done], weights.row<BFloat16>(row++), row_bytes);
    }
  };
  return pack(device, {"", DType::kBF16, {weights.count, weights.width}, read}, Weights::kLossless);
}

void multiply_bf16(dev::Cpu& device, const PackedMatrix& matrix, const Rows& x,
                   const BFloat16* bias, const Rows& out) {
  std::vector<float> wide_bias(bias != nullptr ? out.width : 0);
  std::transform(bias, bias + wide_bias.size(), wide_bias.begin(), kWiden);
  multiply_pieces(device.pool, x, out, [&](const Rows& operand, const Rows& product) {
    matrix.multiply({operand, IntoRows{product, bias != nullptr ? wide_bias.data() : nullptr}});
  });
}

void multiply_untransposed_bf16(dev::Cpu& device, const PackedMatrix& matrix, const Rows& x,
                                const Rows& out) {
  multiply_pieces(device.pool, x, out, [&](const Rows& operand, const Rows& product) {
    matrix.multiply_untransposed(operand, product);
  });
}

void gather_bf16(dev::Cpu& device, const PackedMatrix& matrix, const int32_t* ids,
                 const Rows& out) {
  const int rows = matrix.info().rows;
  for (const int32_t id : std::span(ids, out.count)) {
    if (id < 0 || id >= rows) fail("there is no row {} in a matrix of {} rows", id, rows);
  }
  // Rounding would not keep the bits of a NaN.
  const auto cut = [](float value) {
    return BFloat16{static_cast<uint16_t>(bit_cast<uint32_t>(value) >> 16)};
  };
  fill(
      device.pool, out, [&](int first, const Rows& floats) { matrix.gather(ids + first, floats); },
      cut);
}

}  // namespace tare::cpu
