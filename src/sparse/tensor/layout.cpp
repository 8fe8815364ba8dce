#include "sparse/tensor/layout.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "tare/paths.h"

namespace tare::csr {
namespace {

/// A longer fibre is cut, so that pieces stay comparable.
constexpr int kLongestFibre = 64;
/// With shorter fibres on average, their unforeseeable ends cost more than they save.
constexpr int kWorthwhileFibre = 6;

/// Sorts the entries by one coordinate, and otherwise keeps their order.
void sort_by(Coordinates& all, int mode) {
  if (std::ranges::is_sorted(all.of_mode[mode])) return;
  Indices next(all.shape[mode] + 1);
  for (const int coordinate : all.of_mode[mode]) ++next[coordinate + 1];
  std::partial_sum(next.begin(), next.end(), next.begin());
  Indices places = all.of_mode[mode];
  for (int32_t& place : places) place = next[place]++;
  const auto scatter = [&]<class T>(std::vector<T>& array) {
    std::vector<T> sorted(array.size());
    for (size_t entry = 0; entry < array.size(); ++entry) sorted[places[entry]] = array[entry];
    array = std::move(sorted);
  };
  std::ranges::for_each(all.of_mode, scatter);
  scatter(all.values);
}

/// Whether an entry has the coordinates of the one before it in those modes.
bool continues(const Coordinates& all, std::span<const int> modes, size_t entry) {
  return entry > 0 && std::ranges::all_of(modes, [&](int mode) {
           return all.of_mode[mode][entry] == all.of_mode[mode][entry - 1];
         });
}

void merge_repeats(Coordinates& all, SparseTensor::Repeats repeats) {
  size_t kept = 0;
  for (size_t entry = 0, end = 0; entry < all.values.size(); entry = end, ++kept) {
    double sum = all.values[entry];
    for (end = entry + 1; end < all.values.size() && continues(all, all.order, end); ++end)
      sum += all.values[end];
    for (Indices& coordinates : all.of_mode) coordinates[kept] = coordinates[entry];
    all.values[kept] =
        repeats == SparseTensor::Repeats::kSum ? sum : sum / static_cast<double>(end - entry);
  }
  for (Indices& coordinates : all.of_mode) coordinates.resize(kept);
  all.values.resize(kept);
}

}  // namespace

std::vector<Indices> checked_coordinates(std::span<const int> shape, const View<1>& indices) {
  const int64_t modes = std::ssize(shape);
  if ((indices.dtype != DType::kI32 && indices.dtype != DType::kI64) ||
      indices.count % modes != 0) {
    fail("indices are {} of {}; expected I32 or I64 [entries, {}]", indices.count,
         name_of(indices.dtype), modes);
  }
  std::vector<Indices> of_mode(modes, Indices(indices.count / modes));
  for (int64_t entry = 0, at = 0; at < indices.count; ++entry) {
    for (int mode = 0; mode < modes; ++mode, ++at) {
      const int64_t index = indices.dtype == DType::kI32
                                ? static_cast<const int32_t*>(indices.data)[at]
                                : static_cast<const int64_t*>(indices.data)[at];
      if (index < 0 || index >= shape[mode]) {
        fail("entry {} has the index {} in mode {}; expected at least 0 and below {}", entry, index,
             mode, shape[mode]);
      }
      of_mode[mode][entry] = static_cast<int32_t>(index);
    }
  }
  return of_mode;
}

Coordinates read_coordinates(std::span<const int64_t> shape, const View<1>& indices,
                             const View<1>& values, SparseTensor::Repeats repeats) {
  const int64_t modes = std::ssize(shape);
  if (modes < 3 || modes > kMostModes || std::ranges::min(shape) < 1 ||
      std::ranges::max(shape) > kMostEntries) {
    fail("the shape is [{}]; expected 3 to {} modes of 1 to {}", fmt::join(shape, ", "), kMostModes,
         kMostEntries);
  }
  if (values.count > kMostEntries / kMostModes || indices.count != values.count * modes ||
      (values.dtype != DType::kF32 && values.dtype != DType::kF64)) {
    fail(
        "{} indices have {} values of {}; expected {} indices a value, F32 or F64, and at most {} "
        "entries",
        indices.count, values.count, name_of(values.dtype), modes, kMostEntries / kMostModes);
  }
  require_host_memory("the tensor",
                      24 * std::accumulate(shape.begin(), shape.end(), 0.0) + 16.0 * indices.count);
  Coordinates all{{shape.begin(), shape.end()}, std::vector<int>(modes)};
  all.of_mode = checked_coordinates(all.shape, indices);
  all.values.resize(values.count);
  for (int entry = 0; entry < values.count; ++entry) {
    all.values[entry] = Values{values.data, values.dtype}.at<double>(entry);
    if (!std::isfinite(all.values[entry]))
      fail("entry {} has the value {}", entry, all.values[entry]);
  }
  std::iota(all.order.begin(), all.order.end(), 0);
  std::ranges::stable_sort(all.order, {}, [&](int mode) { return shape[mode]; });
  for (int64_t level = modes - 1; level >= 0; --level) sort_by(all, all.order[level]);
  merge_repeats(all, repeats);
  return all;
}

ModeLayout::ModeLayout(const Coordinates& all, int mode)
    : others(all.order), rows_{all.shape[mode]}, entries_(static_cast<int>(all.values.size())) {
  Coordinates own = all;
  sort_by(own, mode);
  std::erase(others, mode);
  const std::vector<int> uppers(others.begin(), others.end() - 1);
  const Indices& rows = own.of_mode[mode];
  for (int entry = 0; entry < entries_; ++entry) {
    const bool is_new = !continues(own, uppers, entry) || rows[entry] != rows[entry - 1];
    if (is_new || entry - starts_.back() == kLongestFibre) starts_.push_back(entry);
  }
  const bool has_fibres = entries_ > 0 && std::ssize(starts_) <= entries_ / kWorthwhileFibre;
  const int count = has_fibres ? static_cast<int>(starts_.size()) : entries_;
  has_fibres ? starts_.push_back(entries_) : Indices().swap(starts_);

  fibres = {.others = static_cast<int>(others.size()),
            .is_narrow = all.shape[others.back()] <= 1 << 16};
  rows_.starts.resize(rows_.rows + 1);
  const auto fill = [&](auto& coordinates) {
    coordinates.reserve(entries_ + count * uppers.size());
    coordinates.assign(own.of_mode[others.back()].begin(), own.of_mode[others.back()].end());
    for (int fibre = 0; fibre < count; ++fibre) {
      const int entry = has_fibres ? starts_[fibre] : fibre;
      ++rows_.starts[rows[entry] + 1];
      for (const int upper : uppers) coordinates.push_back(own.of_mode[upper][entry]);
    }
  };
  fibres.is_narrow ? fill(narrow_) : fill(wide_);
  std::partial_sum(rows_.starts.begin(), rows_.starts.end(), rows_.starts.begin());
  if (std::ranges::any_of(own.values,
                          [](double value) { return static_cast<float>(value) != value; })) {
    rows_.doubles = std::move(own.values);
  } else if (std::ranges::count(own.values, 1) < entries_) {
    rows_.floats.assign(own.values.begin(), own.values.end());
  }
}

void ModeLayout::place_on(dev::Device& device) {
  Plan& plan = plan_.emplace(device, rows_);
  fibres.a = plan.pattern;
  fibres.starts = plan.arrays.refer_to(device, starts_);
  values = plan.values;
  const auto refer_to = [&](const auto& coordinates) {
    const auto* leaves = plan.arrays.refer_to(device, coordinates);
    fibres.leaves = leaves;
    fibres.uppers = leaves + entries_;
  };
  fibres.is_narrow ? refer_to(narrow_) : refer_to(wide_);
}

}  // namespace tare::csr
