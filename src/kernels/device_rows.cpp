#include "kernels/device_rows.h"

#include <algorithm>

namespace tare {

DeviceRows::DeviceRows(Backend& backend, DType dtype, int count, int width)
    : backend_(backend),
      rows_{nullptr, dtype, count, width, round_up(width, kRowAlignment)},
      memory_(backend.allocate(rows_.bytes())) {
  rows_.data = memory_.as();
}

DeviceRows::DeviceRows(Backend& backend, DType dtype, std::span<const float> values, int width)
    : DeviceRows(backend, dtype, static_cast<int>(values.size() / width), width) {
  with_type(dtype, [&]<class T>(T) {
    std::vector<T> padded(rows_.count * rows_.stride);
    for (int64_t row = 0; row < rows_.count; ++row) {
      std::ranges::transform(values.subspan(row * width, width), &padded[row * rows_.stride],
                             narrow<T>);
    }
    backend.upload(rows_.data, std::as_bytes(std::span(padded)));
  });
}

std::vector<float> DeviceRows::download() const {
  return with_type(rows_.dtype, [&]<class T>(T) {
    std::vector<T> padded(rows_.count * rows_.stride);
    backend_.download(std::as_writable_bytes(std::span(padded)), rows_.data);
    std::vector<float> values(static_cast<size_t>(rows_.count) * rows_.width);
    for (int64_t row = 0; row < rows_.count; ++row) {
      std::ranges::transform(std::span(padded).subspan(row * rows_.stride, rows_.width),
                             &values[row * rows_.width], [](T value) { return widen(value); });
    }
    return values;
  });
}

}  // namespace tare
