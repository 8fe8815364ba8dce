// What the operations of a language model know of a step.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "compiler/batch.h"
#include "kernels/rows/rows.h"
#include "llm/kv/kv_store.h"

namespace tare {

/// Consecutive rows that are tokens of one image.
struct ImageRun {
  int row;
  int end;        ///< The position after the image's last token.
  Rows features;  ///< On the device: those of these tokens.
};

/// A row is a token. Its arrays are on the device, at addresses that follow from their lengths
/// alone, so launches that were recorded for one batch serve every other with the same lengths.
class TokenBatch : public Batch {
 public:
  explicit TokenBatch(const KvStore& store) : kv(store) {}

  [[nodiscard]] CacheTarget target(int layer, kv::Part part) const override {
    return {kv.cache(layer, part), kv.is_coded(layer) ? copy_places : page_places(layer)};
  }
  [[nodiscard]] const TokenPosition* page_places(int layer) const {
    return places + int64_t{kv.table_of(layer)} * size.rows;
  }
  /// For estimates, in which all prefill rows are one prompt.
  [[nodiscard]] int64_t sequences() const { return size.rows - std::max(size.prefill_rows, 1) + 1; }

  const KvStore& kv;
  const int32_t* ids = nullptr;
  const TokenPosition* places = nullptr;  ///< [block table][token]
  /// With a lossy cache: one for each token, with the tables of the pages' exact copies.
  const TokenPosition* copy_places = nullptr;
  const QueryTile* tiles = nullptr;
  const SequenceSpan* spans = nullptr;
  const int32_t* output_rows = nullptr;
  const RopePlace* rope_places = nullptr;
  std::span<const ImageRun> image_runs;  ///< On the host. Only prompts have any.
  const int32_t* positions = nullptr;
  // For a graph that pools.
  const int32_t* types = nullptr;
  const TokenPosition* last_places = nullptr;  ///< Of each token's text.
  const TextRows* texts = nullptr;

  int tile_count = 0;
  int span_count = 0;  ///< With recurrent layers, one for each sequence.
  int context = 0;     ///< For estimates: the tokens in each sequence's cache before the step.
};

}  // namespace tare
