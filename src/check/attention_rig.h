// One sequence's attention, on a device and by the textbook.
#pragma once

#include <cmath>
#include <functional>
#include <vector>

#include "check/rig.h"

namespace tare {

struct AttentionShape {
  DType dtype;
  int head_size;
  int kv_heads;
  int group;
  int tokens;
  int window = 0;
  KvFormat format = KvFormat::kExact;
  bool is_causal = true;
  float cap = 0;
  bool has_sinks = false;
  bool is_latent = false;  ///< Then there is one KV head, which has the whole latent's size.
  bool is_span = false;    ///< Whether tokens see on to the last, as those of an image may.

  [[nodiscard]] int kv_width() const { return kv_heads * head_size; }
  [[nodiscard]] int width() const { return group * kv_width(); }
};

/// The keys and values are in a cache, on pages in reverse order that held NaNs.
class AttentionRig : public Rig {
 public:
  /// Changes the keys and values, [token][head][element], before they are stored.
  using Edit = std::function<void(std::vector<float>& keys, std::vector<float>& values)>;
  using Rig::Rig;

  void fill(const AttentionShape& shape, int64_t page_stride = 0, const Edit& edit = {});

  /// The results of the last `count` tokens.
  std::vector<float> attend(int count, bool as_prompt);
  [[nodiscard]] std::vector<double> expected(int count) const;
  /// A GPU rounds the softmax's weights for its tensor cores, and queries that meet codes.
  [[nodiscard]] double tolerance() const;
  /// The mean square error of the encoded keys or values, from that element of each head on.
  [[nodiscard]] double coding_error(kv::Part part, int first_element = 0) const;

 private:
  const TokenPosition* places_in(const std::vector<int32_t>& pages);
  [[nodiscard]] kv::Codebook train(kv::Part part) const;
  /// Encodes into pages in rising order that held NaNs, and reads them with the plain decoder.
  void encode();
  [[nodiscard]] float scale() const { return 2 / std::sqrt(static_cast<float>(shape_.head_size)); }

  AttentionShape shape_{};
  std::vector<float> queries_;
  std::vector<float> keys_;
  std::vector<float> values_;
  std::vector<float> sinks_;
  const TokenPosition* places_ = nullptr;
  Buffer pool_;
  Cache key_cache_;
  Cache value_cache_;
  CodedCache coded_;
  std::vector<float> decoded_[2];
};

}  // namespace tare
