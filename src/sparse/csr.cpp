#include "sparse/csr.h"

#include <algorithm>
#include <numeric>

#include "core/buffer.h"
#include "core/error.h"

namespace tare::csr {
namespace {

bool has_narrow_columns(const Csr& a) { return a.columns <= 1 << 16; }

/// Calls `use` with the vector that holds the matrix's columns.
template <class Use>
void with_columns(Csr& a, const Use& use) {
  has_narrow_columns(a) ? use(a.narrow_columns) : use(a.wide_columns);
}

template <class To>
void copy_indices(const char* name, const View<1>& indices, int64_t end, std::vector<To>& into) {
  const auto copy = [&]<class Index>(const Index* from) {
    using Unsigned = std::make_unsigned_t<Index>;
    const std::span all(from, indices.count);
    const auto is_outside = [end = static_cast<Unsigned>(end)](Index index) {
      return static_cast<Unsigned>(index) >= end;
    };
    if (std::ranges::count_if(all, is_outside) > 0) {
      const auto first = std::ranges::find_if(all, is_outside);
      fail("{} {} is {}; expected at least 0 and below {}", name, first - all.begin(), *first, end);
    }
    into.reserve(all.size() + kColumnsAhead);
    into.assign(all.begin(), all.end());
  };
  if (indices.dtype == DType::kI32) return copy(static_cast<const int32_t*>(indices.data));
  if (indices.dtype == DType::kI64) return copy(static_cast<const int64_t*>(indices.data));
  if (indices.count > 0) fail("indices are {}; expected I32 or I64", name_of(indices.dtype));
}

/// A matrix that has columns and values, in the order given, and as yet no rows.
Csr read_entries(int64_t rows, int64_t columns, const View<1>& indices, const View<1>& values) {
  const int64_t entries = indices.count;
  if (std::min({rows, columns, entries}) < 0 || std::max({rows, columns, entries}) > kMostEntries) {
    fail("a sparse matrix has {} rows, {} columns and {} entries; expected at most {} of each",
         rows, columns, entries, kMostEntries);
  }
  Csr a{static_cast<int>(rows), static_cast<int>(columns)};
  with_columns(a, [&](auto& held) {
    copy_indices("the column of entry", indices, columns, held);
    held.resize(entries + kColumnsAhead);
  });
  if (values.data == nullptr) return a;
  if (values.count != entries) fail("{} entries have {} values", entries, values.count);
  const auto copy = [&]<class T>(const T* from, auto& into) {
    const std::span all(from, entries);
    if (std::ranges::all_of(all, [](T value) { return to_sum(value) == 1; })) return;
    into.resize(entries);
    std::ranges::transform(all, into.begin(), to_sum<T>);
  };
  if (values.dtype == DType::kF64) {
    copy(static_cast<const double*>(values.data), a.doubles);
  } else if (values.dtype == DType::kF32) {
    copy(static_cast<const float*>(values.data), a.floats);
  } else if (values.dtype == DType::kBF16) {
    copy(static_cast<const BFloat16*>(values.data), a.floats);
  } else {
    fail("values are {}; expected F32, F64 or BF16", name_of(values.dtype));
  }
  return a;
}

template <class T>
std::vector<T> gathered(const std::vector<T>& from, const Indices& sources, int spare = 0) {
  if (from.empty()) return {};
  std::vector<T> into(sources.size() + spare);
  std::ranges::transform(sources, into.begin(), [&](int source) { return from[source]; });
  return into;
}

/// Gives `to` the values and positions of those entries of `from`, which it may be.
void take_values(Csr& to, const Csr& from, Indices sources) {
  to.floats = gathered(from.floats, sources);
  to.doubles = gathered(from.doubles, sources);
  to.positions = from.positions.empty() ? std::move(sources) : gathered(from.positions, sources);
}

/// And their columns.
void take_entries(Csr& to, const Csr& from, Indices sources) {
  to.wide_columns = gathered(from.wide_columns, sources, kColumnsAhead);
  to.narrow_columns = gathered(from.narrow_columns, sources, kColumnsAhead);
  take_values(to, from, std::move(sources));
}

/// Where each row would start, if entries were sorted by row_of(entry).
template <class RowOf>
Indices starts_of(int rows, int entries, const RowOf& row_of) {
  Indices starts(rows + 1);
  for (int entry = 0; entry < entries; ++entry) ++starts[row_of(entry) + 1];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  return starts;
}

/// Whether the columns of every row ascend, as they usually do.
bool is_canonical(Csr& a) {
  int64_t descents = 0;
  with_columns(a, [&](const auto& columns) {
    for (int entry = 1; entry < a.entries(); ++entry)
      descents += columns[entry] <= columns[entry - 1];
    for (int row = 1; row < a.rows; ++row) {
      const int first = a.starts[row];
      if (first > 0 && a.size_in(row) > 0) descents -= columns[first] <= columns[first - 1];
    }
  });
  return descents == 0;
}

void add_up_repeats(Csr& a) {
  if (is_canonical(a)) return;
  // For each column, the last entry that was kept in it, plus one.
  const Buffer memory = allocate_host(a.columns * int64_t{sizeof(int32_t)});
  auto* latest = memory.as<int32_t>();
  Indices kept;
  Indices starts{0};
  for (int row = 0; row < a.rows; ++row) {
    for (int entry = a.starts[row]; entry < a.starts[row + 1]; ++entry) {
      int32_t& earlier = latest[a.column(entry)];
      if (earlier <= a.starts[row]) {
        earlier = entry + 1;
        kept.push_back(entry);
        continue;
      }
      if (a.values().data == nullptr) a.floats.assign(a.entries(), 1);
      if (a.doubles.empty()) a.floats[earlier - 1] += a.floats[entry];
      if (a.floats.empty()) a.doubles[earlier - 1] += a.doubles[entry];
    }
    starts.push_back(static_cast<int32_t>(kept.size()));
  }
  if (std::ssize(kept) == a.entries()) return;
  Indices ranks(a.entries());  // The positions close up.
  take_entries(a, a, std::move(kept));
  a.starts = std::move(starts);
  for (const int position : a.positions) ranks[position] = 1;
  std::exclusive_scan(ranks.begin(), ranks.end(), ranks.begin(), 0);
  a.positions = gathered(ranks, a.positions);
  if (std::ranges::is_sorted(a.positions)) a.positions = Indices();
}

}  // namespace

Indices checked_indices(const char* name, const View<1>& indices, int64_t end) {
  Indices copy;
  copy_indices(name, indices, end, copy);
  return copy;
}

Csr from_compressed(int64_t rows, int64_t columns, const View<1>& starts,
                    const View<1>& column_indices, const View<1>& values, bool sum_repeats) {
  Csr a = read_entries(rows, columns, column_indices, values);
  if (starts.count != rows + 1)
    fail("{} rows have {} starts; expected one more", rows, starts.count);
  a.starts = checked_indices("the start of row", starts, column_indices.count + 1);
  if (a.starts.front() != 0 || a.entries() != column_indices.count ||
      !std::ranges::is_sorted(a.starts)) {
    fail("the starts of the rows do not ascend from 0 to the {} entries", column_indices.count);
  }
  if (sum_repeats) add_up_repeats(a);
  return a;
}

Csr from_coordinates(int64_t rows, int64_t columns, const View<1>& row_indices,
                     const View<1>& column_indices, const View<1>& values, bool sum_repeats) {
  Csr a = read_entries(rows, columns, column_indices, values);
  if (row_indices.count != column_indices.count) {
    fail("entries have {} rows and {} columns", row_indices.count, column_indices.count);
  }
  const Indices given = checked_indices("the row of entry", row_indices, rows);
  const auto entries = static_cast<int>(given.size());
  a.starts = starts_of(a.rows, entries, [&](int entry) { return given[entry]; });
  if (!std::ranges::is_sorted(given)) {
    Indices next = a.starts;
    Indices sources(entries);
    for (int entry = 0; entry < entries; ++entry) sources[next[given[entry]]++] = entry;
    take_entries(a, a, std::move(sources));
  }
  if (sum_repeats) add_up_repeats(a);
  return a;
}

Csr transpose_of(const Csr& a) {
  Csr t{a.columns, a.rows};
  t.starts = starts_of(t.rows, a.entries(), [&](int entry) { return a.column(entry); });
  Indices next = t.starts;
  Indices sources(a.entries());
  with_columns(t, [&](auto& columns) {
    columns.resize(a.entries() + kColumnsAhead);
    for (int place = 0; place < a.rows; ++place) {
      for (int entry = a.starts[place]; entry < a.starts[place + 1]; ++entry) {
        const int to = next[a.column(entry)]++;
        columns[to] = a.row_in(place);
        sources[to] = entry;
      }
    }
  });
  take_values(t, a, std::move(sources));
  return t;
}

Csr with_order(const Csr& a, Indices order) {
  Csr b{a.rows, a.columns, {0}, std::move(order)};
  Indices sources;
  sources.reserve(a.entries());
  for (const int row : b.order) {
    for (int entry = a.starts[row]; entry < a.starts[row + 1]; ++entry) sources.push_back(entry);
    b.starts.push_back(static_cast<int32_t>(sources.size()));
  }
  take_entries(b, a, std::move(sources));
  return b;
}

}  // namespace tare::csr
