#include "kernels/low_rank/low_rank.h"

#include <algorithm>
#include <map>

namespace tare {
namespace {

constexpr int kUpdateAlignment = 64;

int padded_rank(const LowRankUpdate& update) {
  return round_up(static_cast<int>(update.down->shape[0]), PackedUpdate::kRanks);
}

/// Writes element (row, column) of a factor to place index(row, column).
template <class Index>
void lay_out(const TensorSource& factor, DType dtype, std::byte* to, const Index& index) {
  const std::vector<float> values = read_floats(factor);
  with_type(dtype, [&]<class T>(T) {
    for (int row = 0; row < factor.shape[0]; ++row) {
      for (int column = 0; column < factor.shape[1]; ++column) {
        reinterpret_cast<T*>(to)[index(row, column)] =
            narrow<T>(values[row * factor.shape[1] + column]);
      }
    }
  });
}

}  // namespace

int inner_width(std::span<const LowRankUpdate> updates) {
  std::map<int, int> widths;
  int widest = 0;
  for (const LowRankUpdate& update : updates) {
    widest = std::max(widest, widths[update.adapter] += padded_rank(update));
  }
  return widest;
}

PackedUpdates::PackedUpdates(dev::Device& device, std::vector<LowRankUpdate> updates)
    : device_(&device), inner_width_(inner_width(updates)) {
  std::ranges::stable_sort(updates, {}, &LowRankUpdate::adapter);
  adapter_count_ = updates.back().adapter + 1;
  std::vector<std::byte> host;
  const auto take = [&](int64_t bytes) {
    const int64_t offset = std::ssize(host);
    host.resize(round_up(offset + bytes, kUpdateAlignment));
    return offset;
  };

  std::vector<PackedUpdate> packed;
  std::vector<std::pair<int64_t, int64_t>> offsets;
  std::vector<int32_t> starts(adapter_count_ + 1);
  std::vector<int> widths(adapter_count_);
  for (const LowRankUpdate& update : updates) {
    const bool is_bf16 = update.down->dtype == DType::kBF16 && update.up->dtype == DType::kBF16;
    const PackedUpdate& own = packed.emplace_back(PackedUpdate{
        .dtype = is_bf16 ? DType::kBF16 : DType::kF32,
        .rank = padded_rank(update),
        .columns = round_up(static_cast<int>(update.down->shape[1]), PackedUpdate::kBlock),
        .rows = static_cast<int>(update.up->shape[0]),
        .first = update.first,
        .step = update.step,
        .inner = widths[update.adapter],
        .scale = update.scale});
    widths[update.adapter] += own.rank;
    std::fill(starts.begin() + update.adapter + 1, starts.end(), packed.size());
    const int64_t each = int64_t{own.rank} * bytes_of(own.dtype);
    const int64_t down = take(each * own.columns);
    const int64_t up = take(each * round_up(own.rows, PackedUpdate::kBlock));
    lay_out(*update.down, own.dtype, &host[down],
            [&](int k, int at) { return own.down_index(k, at); });
    lay_out(*update.up, own.dtype, &host[up], [&](int row, int k) { return own.up_index(row, k); });
    offsets.emplace_back(down, up);
  }

  const auto packed_bytes = std::as_bytes(std::span(packed));
  const auto start_bytes = std::as_bytes(std::span(starts));
  const int64_t packed_at = take(std::ssize(packed_bytes));
  const int64_t starts_at = take(std::ssize(start_bytes));
  memory_ = device.allocate(std::ssize(host));
  for (size_t i = 0; i < packed.size(); ++i) {
    packed[i].down = memory_.as() + offsets[i].first;
    packed[i].up = memory_.as() + offsets[i].second;
  }
  std::ranges::copy(packed_bytes, &host[packed_at]);
  std::ranges::copy(start_bytes, &host[starts_at]);
  device.upload(memory_.as(), host);
  updates_ = reinterpret_cast<const PackedUpdate*>(memory_.as() + packed_at);
  starts_ = reinterpret_cast<const int32_t*>(memory_.as() + starts_at);
}

Rows PackedUpdates::multiply(const Rows& x, const int32_t* adapters, int width,
                             float* scratch) const {
  const Rows both{scratch, DType::kF32, x.count, 0, round_up(width + inner_width_, kRowAlignment)};
  const Rows out = both.slice_columns(0, width);
  kernels::low_rank(*device_, {x, adapters, both.slice_columns(width, inner_width_), out, updates_,
                               starts_, adapter_count_});
  return out;
}

}  // namespace tare
