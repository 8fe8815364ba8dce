#include <cmath>
#include <numeric>

#include "kernels/harness.h"

namespace tare {
namespace {

struct Shape {
  DType dtype;
  int head_size;
  int kv_heads;
  int group;
  int tokens;
  int window = 0;

  [[nodiscard]] int kv_width() const { return kv_heads * head_size; }
  [[nodiscard]] int width() const { return group * kv_width(); }
};

/// One sequence whose keys and values are in a cache, on pages in reverse order that held NaNs.
class Attention : public OnTarget {
 protected:
  void fill(const Shape& shape, int64_t page_stride = 0) {
    shape_ = shape;
    queries_ = random_values("queries", shape.tokens, shape.width(), shape.dtype);
    keys_ = random_values("keys", shape.tokens, shape.kv_width(), shape.dtype);
    values_ = random_values("values", shape.tokens, shape.kv_width(), shape.dtype);
    std::vector<int32_t> pages(ceil_div(shape.tokens, kPageTokens));
    std::iota(pages.rbegin(), pages.rend(), 0);
    const int32_t* table = on_device(pages);
    std::vector<Place> places(shape.tokens);
    for (int i = 0; i < shape.tokens; ++i) places[i] = {table, i};
    places_ = on_device(places);

    Cache cache{nullptr, shape.dtype, shape.kv_heads, shape.head_size};
    const int64_t bytes = backend().page_bytes(cache);
    cache.page_stride = std::max(page_stride, 2 * bytes);
    pool_ = backend().allocate((std::ssize(pages) - 1) * cache.page_stride + 2 * bytes);
    for (const int32_t page : pages) {
      backend().upload(pool_.as() + page * cache.page_stride,
                       std::vector(2 * bytes, std::byte{0xff}));
    }
    key_cache_ = value_cache_ = cache;
    key_cache_.data = pool_.as();
    value_cache_.data = pool_.as() + bytes;
    const DeviceRows keys(backend(), DType::kF32, keys_, shape.kv_width());
    const DeviceRows values(backend(), DType::kF32, values_, shape.kv_width());
    backend().groups(std::array{
        GroupsCall{
            *keys, shape.head_size, {}, 0, {}, GroupsCall::Target::kKeys, {}, key_cache_, places_},
        GroupsCall{*values,
                   shape.head_size,
                   {},
                   0,
                   {},
                   GroupsCall::Target::kValues,
                   {},
                   value_cache_,
                   places_}});
  }

  /// The results of the last `count` tokens.
  std::vector<float> attend(int count, bool as_prompt) {
    const DeviceRows queries(backend(), backend().operand_type(shape_.dtype),
                             std::span(queries_).last(static_cast<size_t>(count) * shape_.width()),
                             shape_.width());
    const DeviceRows out(backend(), DType::kF32, count, shape_.width());
    std::vector<tare::Run> runs;
    for (int i = 0; as_prompt && i < count; i += kRunTokens) {
      runs.push_back({i, std::min(kRunTokens, count - i)});
    }
    backend().attention({*queries, *out, key_cache_, value_cache_, scale(), shape_.window,
                         places_ + shape_.tokens - count, as_prompt ? count : 0, on_device(runs),
                         static_cast<int>(runs.size())});
    return out.download();
  }

  [[nodiscard]] std::vector<double> expected(int count) const {
    std::vector<double> all;
    const int64_t size = shape_.head_size;
    for (int64_t token = shape_.tokens - count; token < shape_.tokens; ++token) {
      for (int64_t head = 0; head < int64_t{shape_.kv_heads} * shape_.group; ++head) {
        const float* query = &queries_[token * shape_.width() + head * size];
        std::vector<double> sums(size);
        double mass = 0;
        for (int64_t seen = token;
             seen >= 0 && (shape_.window == 0 || token - seen < shape_.window); --seen) {
          const int64_t at = seen * shape_.kv_width() + head / shape_.group * size;
          const double weight =
              std::exp(scale() * std::inner_product(query, query + size, &keys_[at], 0.0));
          mass += weight;
          for (int64_t i = 0; i < size; ++i) sums[i] += weight * values_[at + i];
        }
        for (const double sum : sums) all.push_back(sum / mass);
      }
    }
    return all;
  }

  /// A GPU rounds the softmax's weights for its tensor cores.
  [[nodiscard]] double tolerance() const {
    return on_gpu() && shape_.dtype != DType::kF32 ? 4e-3 : 2e-5;
  }

  void check(int prompt_tokens, int single_tokens) {
    EXPECT_TRUE(is_close(attend(prompt_tokens, true), expected(prompt_tokens), tolerance()));
    EXPECT_TRUE(is_close(attend(single_tokens, false), expected(single_tokens), tolerance()));
  }

 private:
  [[nodiscard]] float scale() const { return 2 / std::sqrt(static_cast<float>(shape_.head_size)); }

  Shape shape_{};
  std::vector<float> queries_;
  std::vector<float> keys_;
  std::vector<float> values_;
  const Place* places_ = nullptr;
  Buffer pool_;
  Cache key_cache_;
  Cache value_cache_;
};

TEST_P(Attention, IsRightForEachTypeHeadSizeAndGroup) {
  for (const Shape& shape : std::vector<Shape>{{DType::kBF16, 64, 3, 3, 70},
                                               {DType::kBF16, 128, 2, 4, 33},
                                               {DType::kBF16, 256, 1, 7, 45},
                                               {DType::kBF16, 10, 2, 11, 31},
                                               {DType::kF16, 64, 2, 1, 32},
                                               {DType::kF16, 80, 1, 2, 65},
                                               {DType::kF16, 200, 1, 1, 20},
                                               {DType::kF32, 7, 2, 2, 40},
                                               {DType::kF32, 96, 1, 1, 35},
                                               {DType::kF32, 256, 1, 1, 19}}) {
    SCOPED_TRACE(testing::Message() << name_of(shape.dtype) << ", heads of " << shape.head_size);
    fill(shape);
    check(std::min(shape.tokens, 37), 2);
  }
}

TEST_P(Attention, MergesTheRangesOfALongSequence) {
  for (const int tokens : {257, 4200}) {
    fill({DType::kBF16, 32, 1, 2, tokens});
    check(3, 2);
  }
}

TEST_P(Attention, SeesExactlyItsWindow) {
  for (const int window : {1, 31, 32, 33, 130, 299, 300, 301}) {
    SCOPED_TRACE(window);
    fill({DType::kBF16, 16, 1, 2, 300, window});
    check(40, 3);
  }
}

TEST_P(Attention, ATokensResultDoesNotDependOnTheOthers) {
  fill({DType::kBF16, 64, 1, 3, 290, 270});
  const std::vector<float> alone = attend(1, false);
  const auto last = [&](const std::vector<float>& all) {
    return std::vector(all.end() - std::ssize(alone), all.end());
  };
  EXPECT_EQ(last(attend(66, false)), alone);
  EXPECT_EQ(last(attend(50, true)), on_gpu() ? attend(1, true) : alone);
}

TEST_P(Attention, ReachesPagesBeyondFourGigabytes) {
  fill({DType::kBF16, 64, 1, 1, 70}, int64_t{9} << 28);
  check(5, 1);
}

INSTANTIATE_TEST_SUITE_P(, Attention, testing::ValuesIn(all_targets()), name_of_target);

}  // namespace
}  // namespace tare
