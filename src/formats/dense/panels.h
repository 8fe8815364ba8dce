// Weights at their full width, for the CPU: [panel][column][slot].
#pragma once

#include <string_view>

#include "core/buffer.h"
#include "core/thread_pool.h"
#include "formats/panel.h"

namespace tare {

template <class T>
class DensePanels {
 public:
  using Element = T;
  static constexpr std::string_view kName = "dense";

  DensePanels(const TensorSource& source, ThreadPool& pool)
      : shape_(source), data_(allocate_host(shape_.padded_elements() * sizeof(T))) {
    std::vector<std::vector<T>> staging(pool.threads());
    pool.run(shape_.panels(), [&](int index, int worker) {
      std::vector<T>& rows = staging[worker];
      read_panel(source, index, rows);
      T* to = panel(index);
      const int64_t columns = shape_.padded_columns();
      for (int64_t left = 0; left < columns; left += kColumnMultiple) {
        for (int row = 0; row < kPanelRows; ++row) {
          for (int64_t column = left; column < left + kColumnMultiple; ++column) {
            to[column * kPanelRows + slot_of<T>(row)] = rows[row * columns + column];
          }
        }
      }
    });
  }

  [[nodiscard]] const PanelShape& shape() const { return shape_; }
  [[nodiscard]] int64_t bytes() const { return data_.bytes(); }
  [[nodiscard]] T* panel(int index) const {
    return data_.as<T>() + index * shape_.panel_elements();
  }

  /// The plain decoder: fills [kPanelRows][padded_columns].
  void decode_panel(int index, std::span<T> rows) const {
    const int64_t columns = shape_.padded_columns();
    for (int row = 0; row < kPanelRows; ++row) {
      for (int64_t column = 0; column < columns; ++column) {
        rows[row * columns + column] = panel(index)[column * kPanelRows + slot_of<T>(row)];
      }
    }
  }

 private:
  PanelShape shape_;
  Buffer data_;
};

}  // namespace tare
