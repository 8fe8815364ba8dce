#include "core/tensor_source.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <numeric>
#include <utility>

#include "core/error.h"
#include "core/numeric.h"

namespace tare {

int64_t TensorSource::elements() const {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

TensorSource view_of(std::string name, DType dtype, std::vector<int64_t> shape,
                     std::span<const std::byte> data) {
  TensorSource source{std::move(name), dtype, std::move(shape),
                      [data](int64_t offset, std::span<std::byte> into) {
                        std::ranges::copy(data.subspan(offset, into.size()), into.begin());
                      }};
  if (source.bytes() != std::ssize(data)) {
    fail("{} needs {} bytes, but was given {}", source.name, source.bytes(), data.size());
  }
  return source;
}

TensorSource tensor_of(std::string name, std::vector<uint8_t> bytes) {
  TensorSource tensor{std::move(name), DType::kU8, {std::ssize(bytes)}};
  tensor.read = [bytes = std::move(bytes)](int64_t offset, std::span<std::byte> into) {
    std::ranges::copy(std::as_bytes(std::span(bytes)).subspan(offset, into.size()), into.begin());
  };
  return tensor;
}

TensorSource stack_rows(std::vector<TensorSource> parts) {
  TensorSource stacked{"", parts.at(0).dtype, {0, parts[0].shape.at(1)}, {}, parts[0].encoding};
  for (const TensorSource& part : parts) {
    if (part.dtype != stacked.dtype || part.encoding != stacked.encoding ||
        part.shape.at(1) != stacked.shape[1]) {
      fail("{} and {} must be held as one matrix, but differ in {}", parts[0].name, part.name,
           part.encoding.scaling.order != stacked.encoding.scaling.order
               ? "their activation order"
               : "width, type or quantisation");
    }
    stacked.name += (stacked.name.empty() ? "" : " + ") + part.name;
    for (const LowRankUpdate& update : part.updates) {
      stacked.updates.emplace_back(update).first += static_cast<int>(stacked.shape[0]);
    }
    stacked.shape[0] += part.shape[0];
  }
  stacked.read = [parts = std::move(parts)](int64_t offset, std::span<std::byte> into) {
    for (const TensorSource& part : parts) {
      const int64_t here = std::min(part.bytes() - offset, std::ssize(into));
      if (here > 0) {
        part.read(offset, into.first(here));
        into = into.subspan(here);
      }
      offset = std::max<int64_t>(offset - part.bytes(), 0);
    }
  };
  return stacked;
}

TensorSource select_rows(TensorSource source, std::vector<int> rows, std::string name) {
  TensorSource selected{
      std::move(name), source.dtype, {std::ssize(rows), source.shape.at(1)}, {}, source.encoding};
  selected.updates = select_updates(source, rows);
  const int64_t row_bytes = source.bytes() / source.shape[0];
  selected.read = [source = std::make_shared<const TensorSource>(std::move(source)),
                   rows = std::make_shared<const std::vector<int>>(std::move(rows)),
                   row_bytes](int64_t offset, std::span<std::byte> into) {
    const int* wanted = rows->data() + offset / row_bytes;
    std::vector<int> places(into.size() / row_bytes);
    std::iota(places.begin(), places.end(), 0);
    std::ranges::sort(places, {}, [&](int place) { return wanted[place]; });
    std::vector<std::byte> run;
    for (auto first = places.begin(); first != places.end();) {
      auto end = first + 1;
      while (end != places.end() && wanted[*end] == wanted[*first] + (end - first)) ++end;
      run.resize((end - first) * row_bytes);
      source->read(wanted[*first] * row_bytes, run);
      for (const std::byte* row = run.data(); first != end; ++first, row += row_bytes) {
        std::memcpy(&into[*first * row_bytes], row, row_bytes);
      }
    }
  };
  return selected;
}

std::vector<LowRankUpdate> select_updates(const TensorSource& source, std::span<const int> rows) {
  std::vector<LowRankUpdate> kept;
  for (LowRankUpdate update : source.updates) {
    std::vector<int> places;
    std::vector<int> own_rows;
    for (int place = 0; place < std::ssize(rows); ++place) {
      const auto [own, off] = std::div(rows[place] - update.first, update.step);
      if (off != 0 || own < 0 || own >= update.up->shape[0]) continue;
      places.push_back(place);
      own_rows.push_back(own);
    }
    if (places.empty()) continue;
    update.first = places[0];
    update.step = places.size() > 1 ? places[1] - places[0] : 1;
    const auto is_uneven = [&](int a, int b) { return b - a != update.step; };
    if (std::ranges::adjacent_find(places, is_uneven) != places.end()) {
      fail("{} cannot take an adapter", source.name);
    }
    update.up = std::make_shared<TensorSource>(
        select_rows(*update.up, std::move(own_rows), update.up->name));
    kept.push_back(std::move(update));
  }
  return kept;
}

TensorSource as_bf16(TensorSource source) {
  if (!is_computable(source.dtype) || source.dtype == DType::kBF16) return source;
  const DType stored_type = std::exchange(source.dtype, DType::kBF16);
  if (!source.encoding.is_plain()) return source;
  source.read = [read = std::move(source.read), stored_type](int64_t offset,
                                                             std::span<std::byte> into) {
    with_type(stored_type, [&]<class T>(T) {
      std::vector<T> stored(into.size() / sizeof(BFloat16));
      read(offset / 2 * int64_t{sizeof(T)}, std::as_writable_bytes(std::span(stored)));
      for (size_t i = 0; i < stored.size(); ++i) {
        const auto rounded = narrow<BFloat16>(widen(stored[i]));
        std::memcpy(&into[i * sizeof rounded], &rounded, sizeof rounded);
      }
    });
  };
  return source;
}

std::vector<float> read_floats(const TensorSource& source) {
  require_computable(source);
  if (!source.encoding.is_plain()) fail("{} is quantised; expected BF16, F16 or F32", source.name);
  return with_type(source.dtype, [&]<class T>(T) {
    std::vector<T> stored(source.elements());
    source.read(0, std::as_writable_bytes(std::span(stored)));
    std::vector<float> floats(stored.size());
    std::ranges::transform(stored, floats.begin(), [](T value) { return widen(value); });
    return floats;
  });
}

void require_computable(const TensorSource& source) {
  if (!is_computable(source.dtype)) {
    fail("{} is {}; expected BF16, F16 or F32", source.name, name_of(source.dtype));
  }
}

void require_matrix(const TensorSource& source) {
  require_computable(source);
  const auto fits = [](int64_t side) { return side >= 1 && side <= kMaxMatrixSide; };
  if (source.shape.size() != 2 || !std::ranges::all_of(source.shape, fits)) {
    fail("{} has shape [{}]; expected a matrix with sides from 1 to {}", source.name,
         fmt::join(source.shape, ", "), kMaxMatrixSide);
  }
}

}  // namespace tare
