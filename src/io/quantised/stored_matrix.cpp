#include "io/quantised/stored_matrix.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <thread>

#include "core/buffer.h"
#include "core/error.h"
#include "io/quantised/parts.h"
#include "layouts/scaled/format.h"

namespace tare {
namespace {

using Packing = StoredMatrix::Packing;

constexpr int64_t kSliceColumns = 256;

/// Where AWQ keeps the row that is number `row` of a word's eight.
constexpr int64_t awq_slot(int64_t row) { return row / 2 + row % 2 * 4; }

/// Exchanges nibble j of word i with nibble i of word j.
void transpose_nibbles(std::array<uint32_t, 8>& words) {
  constexpr std::array<uint32_t, 3> kMasks = {0x0f0f0f0f, 0x00ff00ff, 0x0000ffff};
#pragma GCC unroll 3
  for (int step = 0; step < 3; ++step) {
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) {
      const int apart = 1 << step;
      if ((i & apart) != 0) continue;
      const uint32_t difference = (words[i] >> 4 * apart ^ words[i + apart]) & kMasks[step];
      words[i] ^= difference << 4 * apart;
      words[i + apart] ^= difference;
    }
  }
}

/// What is held of a matrix while its rows are read.
class OpenMatrix {
 public:
  explicit OpenMatrix(std::shared_ptr<const StoredMatrix> stored)
      : stored_(std::move(stored)),
        parts_(stored_->encoding, stored_->columns),
        bands_(ceil_div(stored_->rows, stored_->band_rows)),
        scales_(read_part<std::byte>(stored_->scales, 0, stored_->scales.bytes())),
        rows_left_(stored_->rows) {
    if (const auto& zeros = stored_->zeros) {
      zeros_ = read_part<uint8_t>(zeros->tensor, 0, zeros->tensor.bytes());
    }
    if (stored_->codes.packing == Packing::kRows ||
        stored_->codes.packing == Packing::kSignedRows) {
      return;
    }
    turned_ = allocate_host(stored_->rows * parts_.scales);
    slices_ = std::vector<Slice>(ceil_div(stored_->columns, kSliceColumns));
  }

  /// Returns whether as many rows have now been read as there are.
  bool read(int64_t first, std::span<std::byte> into) {
    const int64_t count = std::ssize(into) / parts_.bytes;
    int64_t stride = parts_.scales;
    std::vector<std::byte> as_stored;
    if (slices_.empty()) {
      stride = stored_->codes.tensor.bytes() / stored_->rows;
      as_stored = read_part<std::byte>(stored_->codes.tensor, first * stride, count * stride);
    } else {
      turn_all();
    }
    const std::byte* codes = slices_.empty() ? as_stored.data() : turned_.as() + first * stride;
    std::ranges::fill(into, std::byte{0});
    for (int64_t i = 0; i < count; ++i) {
      write_codes({codes + i * stride, static_cast<size_t>(stride)}, &into[i * parts_.bytes]);
      write_groups((first + i) / stored_->band_rows, &into[i * parts_.bytes]);
    }
    return (rows_left_ -= count) <= 0;
  }

 private:
  struct Slice {
    std::mutex mutex;
    bool is_turned = false;
  };

  /// Takes the slices that no other thread has, and then waits for the rest.
  void turn_all() {
    if (is_turned_) return;
    for (size_t slice = 0; (slice = next_slice_++) < slices_.size();) turn(slice);
    for (size_t slice = 0; slice < slices_.size(); ++slice) turn(slice);
    is_turned_ = true;
  }

  void turn(size_t slice) {
    const std::lock_guard lock(slices_[slice].mutex);
    if (slices_[slice].is_turned) return;
    const int64_t rows = stored_->rows;
    const int64_t left = static_cast<int64_t>(slice) * kSliceColumns;
    const int64_t columns = std::min(kSliceColumns, stored_->columns - left);
    const int64_t in_word = 32 / parts_.bits;
    const auto words =
        read_part<uint32_t>(stored_->codes.tensor, left * rows / in_word, columns * rows / in_word);
    uint32_t* to = turned_.as<uint32_t>() + left / in_word;
    const int64_t stride = parts_.scales / 4;
    const int64_t across = ceil_div(columns, in_word);
    if (stored_->codes.packing == Packing::kRowWords) {
      for (int64_t row = 0; row < rows; ++row) {
        for (int64_t i = 0; i < across; ++i) to[row * stride + i] = words[i * rows + row];
      }
    } else {
      for (int64_t top = 0; top < rows; top += 8) {
        for (int64_t i = 0; i < across; ++i) {
          std::array<uint32_t, 8> square = {};
          for (int64_t j = 0; j < 8 && 8 * i + j < columns; ++j) {
            square[j] = words[(8 * i + j) * (rows / 8) + top / 8];
          }
          transpose_nibbles(square);
          for (int64_t j = 0; j < 8; ++j) to[(top + j) * stride + i] = square[awq_slot(j)];
        }
      }
    }
    slices_[slice].is_turned = true;
  }

  void write_codes(std::span<const std::byte> from, std::byte* row) const {
    const std::span<const int32_t> order = stored_->encoding.scaling.order;
    if (order.empty()) {
      std::ranges::copy(from, row);
    } else if (parts_.bits == 8) {
      std::ranges::transform(order, row, [&](int32_t column) { return from[column]; });
    } else {
      std::vector<std::byte> spread(2 * from.size());
      for (size_t i = 0; i < from.size(); ++i) {
        spread[2 * i] = from[i] & std::byte{15};
        spread[2 * i + 1] = from[i] >> 4;
      }
      const std::byte* codes = spread.data();
      for (size_t i = 0; i < order.size() / 2; ++i) {
        row[i] = codes[order[2 * i]] | codes[order[2 * i + 1]] << 4;
      }
      if (order.size() % 2 != 0) row[order.size() / 2] = codes[order.back()];
    }
    if (stored_->codes.packing == Packing::kSignedRows) {
      for (std::byte& code : std::span(row, from.size())) code ^= std::byte{0x80};
    } else if (stored_->encoding.format == formats::kFp8) {
      uint8_t largest = 0;
      for (const std::byte code : from) {
        largest = std::max(largest, static_cast<uint8_t>(code & std::byte{0x7f}));
      }
      if (largest == 0x7f) fail("{} holds a NaN", stored_->label);
    }
  }

  void write_groups(int64_t band, std::byte* row) const {
    with_type(parts_.scale_type, [&]<class T>(T scale) {
      for (int64_t group = 0; group < parts_.groups; ++group) {
        const int64_t index =
            stored_->scales_are_transposed ? group * bands_ + band : band * parts_.groups + group;
        std::memcpy(&scale, &scales_[index * sizeof scale], sizeof scale);
        if (!std::isfinite(widen(scale))) {
          fail("{} has a scale that is not finite", stored_->label);
        }
        std::memcpy(row + parts_.scales + group * sizeof scale, &scale, sizeof scale);
      }
    });
    if (!stored_->zeros) return;
    const Packing packing = stored_->zeros->packing;
    for (int64_t group = 0; group < parts_.groups; ++group) {
      const int zero = stored_zero(packing, band, group) + (stored_->zeros_are_lowered ? 1 : 0);
      row[parts_.zeros + group] = static_cast<std::byte>(zero & ((1 << parts_.bits) - 1));
    }
  }

  /// With any bits above it.
  [[nodiscard]] int stored_zero(Packing packing, int64_t band, int64_t group) const {
    const int bits = parts_.bits;
    if (packing == Packing::kSignedRows) {
      return zeros_[band * parts_.groups + group] + (1 << (bits - 1));
    }
    int64_t field = group * bands_ + band;
    if (packing == Packing::kTransposedAwq) field += awq_slot(band % 8) - band % 8;
    if (packing == Packing::kColumnWords) {
      const int in_word = 32 / bits;
      field = (band / in_word * parts_.groups + group) * in_word + band % in_word;
    }
    return zeros_[field * bits / 8] >> field * bits % 8;
  }

  std::shared_ptr<const StoredMatrix> stored_;
  ScaledRow parts_;
  int64_t bands_;
  std::vector<std::byte> scales_;
  std::vector<uint8_t> zeros_;
  Buffer turned_;  ///< The codes row by row, if they are not stored so.
  std::vector<Slice> slices_;
  std::atomic<size_t> next_slice_ = 0;
  std::atomic<bool> is_turned_ = false;
  std::atomic<int64_t> rows_left_;
};

}  // namespace

/// Keeps open the last few matrices that each thread has read.
class MatrixReaders::Recent {
 public:
  void keep(const std::shared_ptr<OpenMatrix>& matrix) {
    constexpr size_t kMost = 4;  // Fusion reads up to three side by side.
    const std::lock_guard lock(mutex_);
    auto& kept = of_thread_[std::this_thread::get_id()];
    std::erase(kept, matrix);
    kept.push_back(matrix);
    if (kept.size() > kMost) kept.pop_front();
  }

  void drop(const std::shared_ptr<OpenMatrix>& matrix) {
    const std::lock_guard lock(mutex_);
    for (auto& [thread, kept] : of_thread_) std::erase(kept, matrix);
  }

 private:
  std::mutex mutex_;
  std::map<std::thread::id, std::deque<std::shared_ptr<OpenMatrix>>> of_thread_;
};

MatrixReaders::MatrixReaders() : recent_(std::make_shared<Recent>()) {}

TensorSource MatrixReaders::source_of(StoredMatrix matrix) const {
  struct Latch {
    std::mutex mutex;
    std::weak_ptr<OpenMatrix> matrix;
  };
  TensorSource source{"", matrix.dtype, {matrix.rows, matrix.columns}, {}, matrix.encoding};
  source.read = [stored = std::make_shared<const StoredMatrix>(std::move(matrix)),
                 latch = std::make_shared<Latch>(),
                 recent = recent_](int64_t offset, std::span<std::byte> into) {
    std::unique_lock lock(latch->mutex);
    std::shared_ptr<OpenMatrix> open = latch->matrix.lock();
    if (!open) latch->matrix = open = std::make_shared<OpenMatrix>(stored);
    lock.unlock();
    recent->keep(open);
    if (open->read(offset / stored->encoding.row_bytes, into)) recent->drop(open);
  };
  return source;
}

}  // namespace tare
