#include "kernels/device_rows.h"

#include <algorithm>

namespace tare {

void upload_rows(Backend& backend, const Rows& to, std::span<const float> values) {
  with_type(to.dtype, [&]<class T>(T) {
    std::vector<T> padded(to.count * to.stride);
    for (int64_t row = 0; row < to.count; ++row) {
      std::ranges::transform(values.subspan(row * to.width, to.width), &padded[row * to.stride],
                             narrow<T>);
    }
    backend.upload(to.data, std::as_bytes(std::span(padded)));
  });
}

void download_rows(Backend& backend, std::span<float> values, const Rows& from) {
  with_type(from.dtype, [&]<class T>(T) {
    std::vector<T> padded(from.count * from.stride);
    backend.download(std::as_writable_bytes(std::span(padded)), from.data);
    for (int64_t row = 0; row < from.count; ++row) {
      std::ranges::transform(std::span(padded).subspan(row * from.stride, from.width),
                             &values[row * from.width], [](T value) { return widen(value); });
    }
  });
}

DeviceRows::DeviceRows(Backend& backend, DType dtype, int count, int width)
    : backend_(backend),
      rows_{nullptr, dtype, count, width, round_up(width, kRowAlignment)},
      memory_(backend.allocate(rows_.bytes())) {
  rows_.data = memory_.as();
}

DeviceRows::DeviceRows(Backend& backend, DType dtype, std::span<const float> values, int width)
    : DeviceRows(backend, dtype, static_cast<int>(values.size() / width), width) {
  upload_rows(backend, rows_, values);
}

std::vector<float> DeviceRows::download() const {
  std::vector<float> values(static_cast<size_t>(rows_.count) * rows_.width);
  download_rows(backend_, values, rows_);
  return values;
}

}  // namespace tare
