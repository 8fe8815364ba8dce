// Attention on the CPU. Positions are cut into fixed ranges. Each range gets a softmax of its own,
// and those merge in order, so a result is the same however tokens are batched or threads shared.
#include <cmath>
#include <cstring>
#include <limits>
#include <span>
#include <vector>

#include "kernels/attention/attention.h"
#include "kernels/attention/cpu/cache.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/attention/cpu/attention.cpp"
#include <hwy/foreach_target.h>

#include "kernels/attention/cpu/coded_product-inl.h"
#include "kernels/rows/cpu/activation-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tare::HWY_NAMESPACE {
namespace {

constexpr int kRangePages = 4;
constexpr int kRangeTokens = kRangePages * kPageTokens;
constexpr float kUnseen = -std::numeric_limits<float>::infinity();

// The softmax state of one query is a row of floats: the weighted values, and then these two.
constexpr int kPeak = 0;
constexpr int kMass = 1;
constexpr int kStateTail = 16;  // Keeps rows aligned.

/// A panel of keys as one of values, or the reverse, in F32.
template <class T>
void transpose_panel(const T* panel, float* into) {
  for (int i = 0; i < kPanelRows; ++i, panel += kPanelRows) {
#pragma GCC unroll 32
    for (int j = 0; j < kPanelRows; ++j) into[j * kPanelRows + i] = widen(panel[slot_of<T>(j)]);
  }
}

/// The queries of one run of tokens that share one KV head: row token * group + head in the group.
class Queries {
 public:
  Queries(const AttentionCall& call, std::span<const PqTable> tables, QueryTile run, int kv_head)
      : call_(call),
        tables_(tables),
        run_(run),
        place_(call.places[run.first]),
        kv_head_(kv_head),
        size_(call.head_size()),
        padded_(round_up(size_, kPanelRows)),
        group_(call.group()) {}

  [[nodiscard]] int first_range() const { return first_seen(0) / kRangeTokens; }
  [[nodiscard]] int end_range() const { return ceil_div(end_seen(run_.count - 1), kRangeTokens); }
  [[nodiscard]] int64_t state_floats() const { return rows() * state_stride(); }
  [[nodiscard]] int64_t scratch_floats() const {
    return int64_t{rows()} * (kRangeTokens + 2 * padded_);
  }

  /// Writes the states of one range.
  template <class T>
  void attend(int range, float* states, float* scratch) const {
    float* scores = scratch;
    float* queries = scratch + int64_t{rows()} * kRangeTokens;
    float* scaled = queries + int64_t{rows()} * padded_;
    for (int row = 0; row < rows(); ++row) {
      float* query = queries + int64_t{row} * padded_;
      std::fill(std::copy_n(head_of(call_.queries, row), size_, query), query + padded_, 0.0F);
    }
    std::fill(scores, queries, 0.0F);
    std::fill_n(states, state_floats(), 0.0F);

    const int end = end_seen(run_.count - 1);
    const int first_page = std::max(range * kRangePages, first_seen(0) / kPageTokens);
    const int end_page = std::min((range + 1) * kRangePages, ceil_div(end, kPageTokens));
    const auto page_of = [&](const Cache& cache, int page) {
      return cpu::head_in_page<T>(cache, place_.pages[page], kv_head_);
    };
    // An exact page is read while the next one is fetched, if that is exact too.
    const auto reader = [&](const Cache& cache, int page, const Cache& next_cache, int next) {
      const T* now = page_of(cache, page);
      const T* ahead = is_coded(next) ? now : page_of(next_cache, next);
      return DenseReader<T>{now, (ahead - now) * int64_t{sizeof(T)}};
    };
    for (int page = first_page; page < end_page; ++page) {
      const Product product{queries, padded_, &scores[page % kRangePages * kPageTokens],
                            kRangeTokens, rows()};
      if (is_coded(page)) {
        add_coded_scores(coded_head(kv::Part::kKeys, page), product, scaled);
        continue;
      }
      const bool is_last = page + 1 == end_page;
      add_product(reader(call_.keys, page, is_last ? call_.values : call_.keys,
                         is_last ? first_page : page + 1),
                  call_.keys.head_size, product);
      if (call_.keys.is_latent) add_later_scores(page_of(call_.values, page), product);
    }
    for (int row = 0; row < rows(); ++row) {
      exponentiate(row / group_, range, scores + int64_t{row} * kRangeTokens,
                   states + row * state_stride() + padded_);
    }
    for (int page = first_page; page < end_page; ++page) {
      float* weights = &scores[page % kRangePages * kPageTokens];
      if (is_coded(page)) {
        add_coded_values(coded_head(kv::Part::kValues, page),
                         {weights, kRangeTokens, states, state_stride(), rows()}, scaled);
        continue;
      }
      const int written = std::min(kPageTokens, end - page * kPageTokens);
      DenseReader<T> values =
          reader(call_.values, page, page + 1 < end_page ? call_.values : call_.keys,
                 std::min(page + 1, (end - 1) / kPageTokens));
      const int skipped = size_ - call_.keys.head_size;
      if (call_.keys.is_latent) {
        add_earlier_values(page_of(call_.keys, page), written,
                           {weights, kRangeTokens, states, state_stride(), rows()});
      }
      for (int first = skipped; first < padded_; first += kPanelRows) {
        add_product(values, written,
                    {weights, kRangeTokens, states + first, state_stride(), rows()});
        values.next += kPanelRows * kPageTokens;
      }
    }
  }

  /// Merges the states of a range into those of all the ranges before it.
  void merge(const float* later, float* states) const {
    for (int row = 0; row < rows(); ++row, later += state_stride(), states += state_stride()) {
      const float* theirs = later + padded_;
      float* ours = states + padded_;
      if (theirs[kMass] == 0) continue;
      if (ours[kMass] == 0) {
        std::copy_n(later, state_stride(), states);
        continue;
      }
      const float peak = std::max(ours[kPeak], theirs[kPeak]);
      const float keep = std::exp(ours[kPeak] - peak);
      const float take = std::exp(theirs[kPeak] - peak);
      for (int i = 0; i < padded_; i += kLanes) {
        store(hn::MulAdd(load(later + i), splat(take), hn::Mul(load(states + i), splat(keep))),
              states + i);
      }
      ours[kPeak] = peak;
      ours[kMass] = ours[kMass] * keep + theirs[kMass] * take;
    }
  }

  void finish(const float* states) const {
    for (int row = 0; row < rows(); ++row, states += state_stride()) {
      const float* tail = states + padded_;
      const int head = kv_head_ * group_ + row % group_;
      const float sunk = call_.sinks != nullptr ? std::exp(call_.sinks[head] - tail[kPeak]) : 0;
      const Floats scale = splat(1 / (tail[kMass] + sunk));
      for (int i = 0; i < size_; i += kLanes) {
        store(hn::Mul(load(states + i), scale), head_of(call_.out, row) + i, size_ - i);
      }
    }
  }

 private:
  [[nodiscard]] int rows() const { return run_.count * group_; }
  [[nodiscard]] int64_t state_stride() const { return padded_ + kStateTail; }
  [[nodiscard]] int end_seen(int token) const {
    return call_.end_seen(call_.last_seen(place_, token));
  }
  [[nodiscard]] int first_seen(int token) const {
    return first_visible(place_.position + token, call_.window);
  }
  [[nodiscard]] float* head_of(const Rows& all, int row) const {
    return all.row(run_.first + row / group_) + int64_t{kv_head_ * group_ + row % group_} * size_;
  }

  /// The part of a latent's scores that comes from its second half, which lies among the values.
  template <class T>
  void add_later_scores(const T* half, const Product& product) const {
    HWY_ALIGN float panel[kPanelRows * kPageTokens];
    for (int first = 0; first < size_ / 2; first += kPanelRows) {
      transpose_panel(half + int64_t{first} * kPageTokens, panel);
      add_product(DenseReader<float, 1, true>{panel}, kPanelRows,
                  product.from(0, size_ / 2 + first));
    }
  }
  /// The weighted sums of its first half, which lies among the keys.
  template <class T>
  void add_earlier_values(const T* half, int tokens, Product product) const {
    HWY_ALIGN float panel[kPanelRows * kPageTokens];
    for (int first = 0; first < size_ / 2; first += kPanelRows, product.sums += kPanelRows) {
      transpose_panel(half + int64_t{first} * kPageTokens, panel);
      add_product(DenseReader<float, 1, true>{panel}, tokens, product);
    }
  }

  [[nodiscard]] bool is_coded(int page) const {
    return call_.coded.format != KvFormat::kExact && reads_coded(place_.position, page);
  }
  /// A page's keys fetch its values, and those fetch keys of the next range.
  [[nodiscard]] CodedHead coded_head(kv::Part part, int page) const {
    const auto head_at = [&](kv::Part its_part, int its_page) {
      const int32_t* pages = call_.coded.places[run_.first].pages;
      return call_.coded.head(call_.keys, its_part, pages[its_page], kv_head_);
    };
    const kv::Head head = head_at(part, page);
    const kv::Head next = head.has_keys() ? head_at(kv::Part::kValues, page)
                          : is_coded(page + kRangePages)
                              ? head_at(kv::Part::kKeys, page + kRangePages)
                              : head;
    prefetch(next.data, next.code_bytes(), next.bytes() - next.code_bytes());
    return {head, next.data - head.data,
            tables_.empty() ? nullptr : &tables_[static_cast<int>(part)]};
  }

  /// Turns a row of scores into weights, which are zero where the token sees nothing.
  void exponentiate(int token, int range, float* scores, float* tail) const {
    const int first = std::clamp(first_seen(token) - range * kRangeTokens, 0, kRangeTokens);
    const int end = std::clamp(end_seen(token) - range * kRangeTokens, 0, kRangeTokens);
    if (first == end) {
      std::fill_n(scores, kRangeTokens, 0.0F);
      return;
    }
    const float bound = call_.cap / call_.scale;
    for (int i = 0; bound > 0 && i < end; i += kLanes) {
      const Floats share = activate(Activation::kTanh, hn::Mul(load(scores + i), splat(1 / bound)));
      store(hn::Mul(share, splat(bound)), scores + i);
    }
    std::fill(scores, scores + first, kUnseen);
    std::fill(scores + end, scores + kRangeTokens, kUnseen);
    Floats peaks = splat(kUnseen);
    for (int i = 0; i < end; i += kLanes) peaks = hn::Max(peaks, load(scores + i));
    const float peak = max_of(peaks);
    Floats mass = splat(0);
    for (int i = 0; i < kRangeTokens; i += kLanes) {
      const Floats exponents = hn::Mul(hn::Sub(load(scores + i), splat(peak)), splat(call_.scale));
      const Floats weights = i >= end ? splat(0) : exponential(exponents);
      store(weights, scores + i);
      mass = hn::Add(mass, weights);
    }
    tail[kPeak] = peak * call_.scale;
    tail[kMass] = sum_of(mass);
  }

  const AttentionCall& call_;
  std::span<const PqTable> tables_;  // Of the keys and the values, if they have codebooks.
  QueryTile run_;
  TokenPosition place_;
  int kv_head_;
  int size_;
  int padded_;
  int group_;
};

/// One thread takes all of a task's ranges.
template <class T>
void attend_whole(dev::Cpu& device, int worker, const Queries& queries) {
  float* states = device.scratch(worker, 2 * queries.state_floats() + queries.scratch_floats());
  float* later = states + queries.state_floats();
  float* scratch = later + queries.state_floats();
  queries.attend<T>(queries.first_range(), states, scratch);
  for (int range = queries.first_range() + 1; range < queries.end_range(); ++range) {
    queries.attend<T>(range, later, scratch);
    queries.merge(later, states);
  }
  queries.finish(states);
}

/// Too few tasks to keep the threads evenly busy: they share out the ranges instead.
template <class T, class Task>
void attend_split(dev::Cpu& device, int tasks, const Task& task_of) {
  int ranges = 0;
  for (int task = 0; task < tasks; ++task) {
    ranges = std::max(ranges, task_of(task).end_range() - task_of(task).first_range());
  }
  const int64_t stride = task_of(0).state_floats();
  float* states = device.shared_scratch(stride * tasks * ranges);
  device.pool.run(tasks * ranges, [&](int piece, int worker) {
    const Queries queries = task_of(piece / ranges);
    const int range = queries.first_range() + piece % ranges;
    if (range >= queries.end_range()) return;
    queries.attend<T>(range, states + piece * stride,
                      device.scratch(worker, queries.scratch_floats()));
  });
  device.pool.run(tasks, [&](int task, int) {
    const Queries queries = task_of(task);
    float* first = states + stride * task * ranges;
    for (int i = 1; i < queries.end_range() - queries.first_range(); ++i) {
      queries.merge(first + i * stride, first);
    }
    queries.finish(first);
  });
}

}  // namespace

void attention(dev::Cpu& device, const AttentionCall& call) {
  const int singles = call.queries.count - call.prefill_rows;
  const int tiles = singles + call.tile_count;
  const int tasks = tiles * call.keys.heads;
  std::vector<PqTable> tables;
  if (call.coded.format == KvFormat::kPq)
    tables = {PqTable(call.coded.books[0]), PqTable(call.coded.books[1])};
  const auto task_of = [&](int task) {
    const int run = task % tiles;
    return Queries(call, tables, run < singles ? QueryTile{run, 1} : call.tiles[run - singles],
                   task / tiles);
  };
  with_type(call.keys.dtype, [&]<class T>(T) {
    if (call.tile_count == 0 && tasks < 4 * device.pool.threads()) {
      attend_split<T>(device, tasks, task_of);
      return;
    }
    device.pool.run(tasks,
                    [&](int task, int worker) { attend_whole<T>(device, worker, task_of(task)); });
  });
}

}  // namespace tare::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
#include "device/dispatch.h"

namespace tare {

HWY_EXPORT(attention);

void cpu::attention(dev::Cpu& device, const AttentionCall& call) {
  TARE_DISPATCH(attention)(device, call);
}

}  // namespace tare
#endif
