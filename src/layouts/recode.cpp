#include "layouts/recode.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <mutex>

#include "core/numeric.h"
#include "layouts/encodings.h"

namespace tare {
namespace {

/// Calls use(row) with each of `count` rows, of which about a megabyte is held at a time.
template <class Use>
void for_each_row(const TensorSource& source, int64_t first, int64_t count, const Use& use) {
  const int64_t columns = source.shape.back();
  const int64_t batch = ceil_div(int64_t{1} << 18, columns);
  std::vector<float> rows;
  for (int64_t done = 0; done < count; done += batch) {
    rows.resize(std::min(batch, count - done) * columns);
    read_rows(source, first + done, rows);
    for (std::span left(rows); !left.empty(); left = left.subspan(columns)) {
      use(left.first(columns));
    }
  }
}

/// A matrix's plain bytes, which are read once for all who hold them at a time.
class WholeMatrix {
 public:
  explicit WholeMatrix(TensorSource matrix) : matrix_(std::move(matrix)) {}

  std::shared_ptr<const std::vector<std::byte>> bytes() {
    const std::scoped_lock lock(mutex_);
    if (auto held = bytes_.lock()) return held;
    const auto bytes = std::make_shared<std::vector<std::byte>>();
    if (matrix_.encoding.is_plain()) {
      bytes->resize(matrix_.bytes());
      matrix_.read(0, *bytes);
    } else {
      const std::vector<float> weights = decode_rows(matrix_);
      const auto decoded = std::as_bytes(std::span(weights));
      bytes->assign(decoded.begin(), decoded.end());
    }
    bytes_ = bytes;
    return bytes;
  }

 private:
  TensorSource matrix_;
  std::mutex mutex_;
  std::weak_ptr<const std::vector<std::byte>> bytes_;
};

}  // namespace

void read_rows(const TensorSource& source, int64_t first, std::span<float> into) {
  with_type(source.dtype, [&]<class T>(T) {
    std::vector<T> stored(into.size());
    source.read(first * source.shape.back() * bytes_of(source.dtype),
                std::as_writable_bytes(std::span(stored)));
    std::ranges::transform(stored, into.begin(), [](T value) { return widen(value); });
  });
}

TensorSource transposed(TensorSource matrix) {
  const DType dtype = matrix.encoding.is_plain() ? matrix.dtype : DType::kF32;
  const int64_t rows = matrix.shape.at(1);
  const int64_t columns = matrix.shape[0];
  TensorSource result{matrix.name + std::string(kTransposed), dtype, {rows, columns}};
  result.read = [=, whole = std::make_shared<WholeMatrix>(std::move(matrix))](
                    int64_t offset, std::span<std::byte> into) {
    // Any row needs all of the source, so a thread holds that until it reads another, or the end.
    thread_local std::shared_ptr<const std::vector<std::byte>> held;
    held = whole->bytes();
    with_type(dtype, [&]<class T>(T) {
      const int64_t count = std::ssize(into) / columns / bytes_of(dtype);
      const std::byte* from = held->data() + offset / columns;
      for (int64_t column = 0; column < columns; ++column, from += rows * sizeof(T)) {
        for (int64_t row = 0; row < count; ++row) {
          std::memcpy(&into[(row * columns + column) * sizeof(T)], from + row * sizeof(T),
                      sizeof(T));
        }
      }
    });
    if (offset + into.size() == held->size()) held.reset();
  };
  return result;
}

ColumnSums sum_columns(const TensorSource& source) {
  const int64_t columns = source.shape.back();
  ColumnSums sums{std::vector<double>(columns), std::vector<double>(columns)};
  for_each_row(source, 0, source.elements() / columns, [&](std::span<const float> row) {
    for (size_t i = 0; i < row.size(); ++i) {
      const double weight = row[i];
      sums.magnitudes[i] += std::abs(weight);
      sums.squares[i] += weight * weight;
    }
  });
  return sums;
}

TensorSource recode(TensorSource source, DType dtype, Encoding encoding, RowCoder coder) {
  TensorSource coded{source.name, dtype, source.shape, {}, std::move(encoding)};
  const int64_t row_bytes = coded.bytes() / coded.shape[0];
  coded.read = [source = std::move(source), coder = std::move(coder), row_bytes](
                   int64_t offset, std::span<std::byte> into) {
    // A file is written in chunks, which begin and end inside rows.
    const int64_t first = offset / row_bytes;
    const int64_t count = ceil_div(offset + std::ssize(into), row_bytes) - first;
    std::vector<std::byte> rows(count * row_bytes);
    std::span left(rows);
    for_each_row(source, first, count, [&](std::span<float> weights) {
      coder(weights, left.first(row_bytes));
      left = left.subspan(row_bytes);
    });
    std::copy_n(rows.begin() + offset % row_bytes, into.size(), into.begin());
  };
  return coded;
}

}  // namespace tare
