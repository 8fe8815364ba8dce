#include <cmath>
#include <numeric>

#include "formats/kv/codebook.h"
#include "kernels/harness.h"

namespace tare {
namespace {

constexpr std::array kLossyFormats = {KvFormat::kFp8, KvFormat::kInt4, KvFormat::kPq};
constexpr std::array kParts = {kv::Part::kKeys, kv::Part::kValues};

struct Shape {
  DType dtype;
  int head_size;
  int kv_heads;
  int group;
  int tokens;
  int window = 0;
  KvFormat format = KvFormat::kExact;

  [[nodiscard]] int kv_width() const { return kv_heads * head_size; }
  [[nodiscard]] int width() const { return group * kv_width(); }
};

/// One sequence whose keys and values are in a cache, on pages in reverse order that held NaNs.
class Attention : public OnTarget {
 protected:
  /// Changes the keys and values, [token][head][element], before they are stored.
  using Edit = std::function<void(std::vector<float>& keys, std::vector<float>& values)>;

  void fill(const Shape& shape, int64_t page_stride = 0, const Edit& edit = {}) {
    shape_ = shape;
    queries_ = random_values("queries", shape.tokens, shape.width(), shape.dtype);
    keys_ = random_values("keys", shape.tokens, shape.kv_width(), shape.dtype);
    values_ = random_values("values", shape.tokens, shape.kv_width(), shape.dtype);
    if (edit) edit(keys_, values_);
    std::vector<int32_t> pages(ceil_div(shape.tokens, kPageTokens));
    std::iota(pages.rbegin(), pages.rend(), 0);
    places_ = places_in(pages);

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
    coded_ = {shape.format};
    if (shape.format != KvFormat::kExact) encode();
  }

  /// The mean square error of the encoded keys or values, from that element of each head on.
  [[nodiscard]] double coding_error(kv::Part part, int first_element = 0) const {
    const std::vector<float>& exact = part == kv::Part::kKeys ? keys_ : values_;
    const int page = kPageTokens * shape_.kv_width();
    double sum = 0;
    int count = 0;
    for (int i = page; i < shape_.tokens / kPageTokens * page; ++i) {
      if (i % shape_.head_size < first_element) continue;
      sum += std::pow(decoded_[static_cast<int>(part)][i] - exact[i], 2);
      ++count;
    }
    return sum / count;
  }

  /// The results of the last `count` tokens.
  std::vector<float> attend(int count, bool as_prompt) {
    const DeviceRows queries(backend(), backend().operand_type(shape_.dtype),
                             std::span(queries_).last(static_cast<size_t>(count) * shape_.width()),
                             shape_.width());
    const DeviceRows out(backend(), DType::kF32, count, shape_.width());
    std::vector<tare::Run> runs;
    const int first = shape_.tokens - count;
    for (int i = 0; as_prompt && i < count; i += runs.back().count) {
      runs.push_back({i, run_length(first + i, count - i, shape_.format != KvFormat::kExact)});
    }
    CodedCache coded = coded_;
    if (coded.places != nullptr) coded.places += first;
    backend().attention({*queries, *out, key_cache_, value_cache_, scale(), shape_.window,
                         places_ + first, as_prompt ? count : 0, on_device(runs),
                         static_cast<int>(runs.size()), coded});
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
          const bool is_coded =
              shape_.format != KvFormat::kExact && seen >= 32 && seen / 32 != token / 32;
          const float* key = &(is_coded ? decoded_[0] : keys_)[at];
          const float* value = &(is_coded ? decoded_[1] : values_)[at];
          const double weight =
              std::exp(scale() * std::inner_product(query, query + size, key, 0.0));
          mass += weight;
          for (int64_t i = 0; i < size; ++i) sums[i] += weight * value[i];
        }
        for (const double sum : sums) all.push_back(sum / mass);
      }
    }
    return all;
  }

  /// A GPU rounds the softmax's weights for its tensor cores, and queries that meet codes.
  [[nodiscard]] double tolerance() const {
    if (on_gpu() && shape_.format != KvFormat::kExact) return 1.5e-2;
    if (shape_.format == KvFormat::kInt4) return 3e-4;  // The CPU rounds both to 16 bits.
    return on_gpu() && shape_.dtype != DType::kF32 ? 4e-3 : 2e-5;
  }

  void check(int prompt_tokens, int single_tokens) {
    EXPECT_TRUE(is_close(attend(prompt_tokens, true), expected(prompt_tokens), tolerance()));
    EXPECT_TRUE(is_close(attend(single_tokens, false), expected(single_tokens), tolerance()));
  }

 private:
  const Place* places_in(const std::vector<int32_t>& pages) {
    const int32_t* table = on_device(pages);
    std::vector<Place> places(shape_.tokens);
    for (int i = 0; i < shape_.tokens; ++i) places[i] = {table, i};
    return on_device(places);
  }

  [[nodiscard]] kv::Codebook train(kv::Part part) const {
    if (shape_.tokens < 4 * kPageTokens) return kv::make_codebook(kv::grid_centroids());
    const std::span all(part == kv::Part::kKeys ? keys_ : values_);
    const size_t page = size_t{kPageTokens} * shape_.kv_width();
    kv::CodebookTrainer trainer(part);
    for (size_t at = 0; at + page <= all.size(); at += page) {
      trainer.add(all.subspan(at, page), shape_.head_size);
    }
    return kv::make_codebook(trainer.train());
  }

  /// Encodes into pages in rising order that held NaNs, and reads them with the plain decoder.
  void encode() {
    std::vector<int32_t> pages(ceil_div(shape_.tokens, kPageTokens));
    std::iota(pages.begin(), pages.end(), 0);
    std::vector<kv::Codebook> books(2);
    if (shape_.format == KvFormat::kPq) books = {train(kParts[0]), train(kParts[1])};
    const int64_t stride = int64_t{shape_.kv_heads} * coded_.head_bytes(key_cache_);
    std::vector bytes(pages.size() * stride, std::byte{0xff});
    coded_ = {shape_.format, on_device(bytes), stride, on_device(books), places_in(pages)};
    backend().encode({key_cache_, value_cache_, coded_, places_, shape_.tokens});

    backend().download(bytes, coded_.data);
    const CodedCache on_host{shape_.format, bytes.data(), stride, books.data()};
    for (const kv::Part part : kParts) {
      std::vector<float>& decoded = decoded_[static_cast<int>(part)];
      decoded.resize(keys_.size());
      for (int i = 0; i < std::ssize(decoded); ++i) {
        const int token = i / shape_.kv_width();
        const int head = i / shape_.head_size % shape_.kv_heads;
        decoded[i] = kv::decode(on_host.head(key_cache_, part, token / kPageTokens, head),
                                token % kPageTokens, i % shape_.head_size);
      }
    }
  }

  [[nodiscard]] float scale() const { return 2 / std::sqrt(static_cast<float>(shape_.head_size)); }

  Shape shape_{};
  std::vector<float> queries_;
  std::vector<float> keys_;
  std::vector<float> values_;
  const Place* places_ = nullptr;
  Buffer pool_;
  Cache key_cache_;
  Cache value_cache_;
  CodedCache coded_;
  std::vector<float> decoded_[2];
};

TEST_P(Attention, IsRightForEachTypeHeadSizeAndGroup) {
  for (const Shape& shape : std::vector<Shape>{{DType::kBF16, 64, 3, 3, 70},
                                               {DType::kBF16, 128, 2, 4, 33},
                                               {DType::kBF16, 256, 1, 7, 45},
                                               {DType::kBF16, 512, 1, 2, 37},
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

TEST_P(Attention, ReadsEncodedPagesForEachTypeHeadSizeAndGroup) {
  for (Shape shape : std::vector<Shape>{{DType::kBF16, 64, 2, 3, 100},
                                        {DType::kBF16, 128, 1, 4, 66},
                                        {DType::kBF16, 256, 1, 1, 66},
                                        {DType::kBF16, 288, 1, 1, 66},
                                        {DType::kF16, 80, 1, 9, 66},
                                        {on_gpu() ? DType::kF16 : DType::kF32, 7, 2, 2, 97, 50}}) {
    for (const KvFormat format : kLossyFormats) {
      SCOPED_TRACE(testing::Message() << int(format) << ", heads of " << shape.head_size);
      shape.format = format;
      fill(shape);
      check(shape.head_size == 64 ? 21 : 5, 3);
    }
  }
}

TEST_P(Attention, ChunkingDoesNotChangeWhichPagesAreReadEncoded) {
  fill({DType::kBF16, 32, 1, 2, 290, 250, KvFormat::kInt4});
  check(40, 3);
  const std::vector<float> together = attend(40, !on_gpu());
  const std::vector<float> apart = attend(3, false);
  EXPECT_EQ(std::vector(together.end() - std::ssize(apart), together.end()), apart);
}

TEST_P(Attention, EncodingIsPreciseDespiteHugeKeyChannels) {
  const auto add_outliers = [](std::vector<float>& keys, std::vector<float>& /*values*/) {
    for (size_t i = 0; i < keys.size(); i += 64) {
      keys[i] *= 256;
      keys[i + 2] += 300;
    }
  };
  // The other channels are of size 1, and 16 even steps from -2.5 to 2.5 leave an error of 0.009.
  for (const auto& [format, limit] :
       {std::pair{KvFormat::kFp8, 0.001}, {KvFormat::kInt4, 0.009}, {KvFormat::kPq, 0.007}}) {
    fill({DType::kF32, 64, 1, 1, 160, 0, format}, 0, add_outliers);
    EXPECT_LT(coding_error(kv::Part::kKeys, 2), limit);
    EXPECT_LT(coding_error(kv::Part::kValues), 1.6 * limit);
  }
}

TEST_P(Attention, EncodingDoesNotHideWhatIsNotFinite) {
  for (const KvFormat format : kLossyFormats) {
    for (const bool in_keys : {true, false}) {
      fill({DType::kBF16, 16, 1, 1, 65, 0, format}, 0,
           [&](auto& keys, auto& values) { (in_keys ? keys : values)[40 * 16 + 3] = INFINITY; });
      EXPECT_TRUE(std::isnan(attend(1, false)[3]));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, Attention, testing::ValuesIn(all_targets()), name_of_target);

}  // namespace
}  // namespace tare
