#include "check/attention_rig.h"

#include <numeric>

#include "codecs/kv/codebook.h"

namespace tare {

void AttentionRig::fill(const AttentionShape& shape, int64_t page_stride, const Edit& edit) {
  shape_ = shape;
  queries_ = random_values("queries", shape.tokens, shape.width(), shape.dtype);
  keys_ = random_values("keys", shape.tokens, shape.kv_width(), shape.dtype);
  values_ = random_values("values", shape.tokens, shape.kv_width(), shape.dtype);
  sinks_ = random_values("sinks", 1, shape.kv_heads * shape.group);
  for (float& sink : sinks_) sink += 4;
  if (shape.is_latent) values_ = keys_;
  if (edit) edit(keys_, values_);
  std::vector<int32_t> pages(ceil_div(shape.tokens, kPageTokens));
  std::iota(pages.rbegin(), pages.rend(), 0);
  places_ = places_in(pages);

  const int size = shape.is_latent ? shape.head_size / 2 : shape.head_size;
  Cache cache{nullptr, shape.dtype, shape.kv_heads, size, 0, shape.is_latent};
  const int64_t bytes = kernels::page_bytes(device(), cache);
  cache.page_stride = std::max(page_stride, 2 * bytes);
  pool_ = device().allocate((std::ssize(pages) - 1) * cache.page_stride + 2 * bytes);
  for (const int32_t page : pages) {
    device().upload(pool_.as() + page * cache.page_stride, std::vector(2 * bytes, std::byte{0xff}));
  }
  key_cache_ = value_cache_ = cache;
  key_cache_.data = pool_.as();
  value_cache_.data = pool_.as() + bytes;
  const DeviceRows keys(device(), DType::kF32, keys_, shape.kv_width());
  const DeviceRows values(device(), DType::kF32, values_, shape.kv_width());
  const auto write = [&](const Rows& x, NormRopeCall::Target target, const Cache& into) {
    const int skipped = target == NormRopeCall::Target::kValues ? shape.head_size - size : 0;
    return NormRopeCall{x.slice_columns(skipped, shape.kv_heads * size),
                        size,
                        {},
                        0,
                        {},
                        target,
                        {},
                        into,
                        places_};
  };
  kernels::norm_rope(device(),
                     std::array{write(*keys, NormRopeCall::Target::kKeys, key_cache_),
                                write(*values, NormRopeCall::Target::kValues, value_cache_)});
  coded_ = {shape.format};
  if (shape.format != KvFormat::kExact) encode();
}

std::vector<float> AttentionRig::attend(int count, bool as_prompt) {
  const DeviceRows queries(device(), device().operand_type(shape_.dtype),
                           std::span(queries_).last(static_cast<size_t>(count) * shape_.width()),
                           shape_.width());
  const DeviceRows out(device(), DType::kF32, count, shape_.width());
  std::vector<QueryTile> tiles;
  const int first = shape_.tokens - count;
  for (int i = 0; as_prompt && i < count; i += tiles.back().count) {
    tiles.push_back(
        {i, query_tile_length(first + i, count - i, shape_.format != KvFormat::kExact)});
  }
  const TokenPosition last = from_device(places_ + shape_.tokens - 1, 1)[0];
  const TokenPosition* places =
      shape_.is_causal ? places_ + first : on_device(std::vector(count, last));
  CodedCache coded = coded_;
  if (coded.places != nullptr) coded.places += first;
  const AttentionCall call{*queries,
                           *out,
                           key_cache_,
                           value_cache_,
                           scale(),
                           shape_.window,
                           places,
                           as_prompt ? count : 0,
                           on_device(tiles),
                           static_cast<int>(tiles.size()),
                           coded,
                           shape_.is_causal,
                           shape_.cap,
                           shape_.has_sinks ? on_device(sinks_) : nullptr};
  kernels::attention(device(), shape_.is_span ? call.for_span(0, count, shape_.tokens) : call);
  return out.download();
}

std::vector<double> AttentionRig::expected(int count) const {
  std::vector<double> all;
  const int64_t size = shape_.head_size;
  for (int64_t token = shape_.tokens - count; token < shape_.tokens; ++token) {
    for (int64_t head = 0; head < int64_t{shape_.kv_heads} * shape_.group; ++head) {
      const float* query = &queries_[token * shape_.width() + head * size];
      std::vector<double> sums(size);
      double mass = shape_.has_sinks ? std::exp(double{sinks_[head]}) : 0;
      for (int64_t seen = shape_.is_causal && !shape_.is_span ? token : shape_.tokens - 1;
           seen >= 0 && (shape_.window == 0 || token - seen < shape_.window); --seen) {
        const int64_t at = seen * shape_.kv_width() + head / shape_.group * size;
        const bool is_coded =
            shape_.format != KvFormat::kExact && seen >= 32 && seen / 32 != token / 32;
        const float* key = &(is_coded ? decoded_[0] : keys_)[at];
        const float* value = &(is_coded ? decoded_[1] : values_)[at];
        const double score = scale() * std::inner_product(query, query + size, key, 0.0);
        const double weight =
            std::exp(shape_.cap > 0 ? shape_.cap * std::tanh(score / shape_.cap) : score);
        mass += weight;
        for (int64_t i = 0; i < size; ++i) sums[i] += weight * value[i];
      }
      for (const double sum : sums) all.push_back(sum / mass);
    }
  }
  return all;
}

double AttentionRig::tolerance() const {
  if (is_on_gpu() && shape_.format != KvFormat::kExact) return 1.5e-2;
  if (shape_.format == KvFormat::kInt4) return 3e-4;  // The CPU rounds both to 16 bits.
  return is_on_gpu() && shape_.dtype != DType::kF32 ? 4e-3 : 2e-5;
}

double AttentionRig::coding_error(kv::Part part, int first_element) const {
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

const TokenPosition* AttentionRig::places_in(const std::vector<int32_t>& pages) {
  const int32_t* table = on_device(pages);
  std::vector<TokenPosition> places(shape_.tokens);
  for (int i = 0; i < shape_.tokens; ++i) places[i] = {table, i};
  return on_device(places);
}

kv::Codebook AttentionRig::train(kv::Part part) const {
  if (shape_.tokens < 4 * kPageTokens) return kv::make_codebook(kv::grid_centroids());
  const std::span all(part == kv::Part::kKeys ? keys_ : values_);
  const size_t page = size_t{kPageTokens} * shape_.kv_width();
  kv::CodebookTrainer trainer(part);
  for (size_t at = 0; at + page <= all.size(); at += page) {
    trainer.add(all.subspan(at, page), shape_.head_size);
  }
  return kv::make_codebook(trainer.train());
}

void AttentionRig::encode() {
  constexpr std::array kParts = {kv::Part::kKeys, kv::Part::kValues};
  std::vector<int32_t> pages(ceil_div(shape_.tokens, kPageTokens));
  std::iota(pages.begin(), pages.end(), 0);
  std::vector<kv::Codebook> books(2);
  if (shape_.format == KvFormat::kPq) books = {train(kParts[0]), train(kParts[1])};
  const int64_t stride = int64_t{shape_.kv_heads} * coded_.head_bytes(key_cache_);
  std::vector bytes(pages.size() * stride, std::byte{0xff});
  coded_ = {shape_.format, on_device(bytes), stride, on_device(books), places_in(pages)};
  kernels::encode_pages(device(), {key_cache_, value_cache_, coded_, places_, shape_.tokens});

  device().download(bytes, coded_.data);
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

}  // namespace tare
