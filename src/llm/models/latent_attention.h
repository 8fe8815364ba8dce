// DeepSeek's multi-head latent attention. Keys and values are never expanded: their matrix is
// folded into the queries and the results, so that the cache holds only each token's latent.
#pragma once

#include "llm/models/decoder.h"

namespace tare {

struct LatentBlock {
  int query_rank;  ///< Zero if the queries have one projection.
  int rank;        ///< Of the latent, without the key that rope turns.
  // Of each head.
  int plain_size;
  int turned_size;
  int value_size;

  double scale;
  bool is_interleaved;
  bool bias;
};

LatentBlock read_latent_attention(const Config& config);

Value latent_attention(Decoder& decoder, WeightStore& weights, Value x, Value rope_table,
                       const std::string& name, const LatentBlock& block);

}  // namespace tare
