// A GGUF model as transformers would have it, so that the families need not know of GGUF.
#pragma once

#include <cstdint>
#include <vector>

#include "io/gguf/file.h"

namespace tare::gguf {

struct Translated {
  Config config;          ///< With the keys of a generation_config.json too.
  Checkpoint checkpoint;  ///< Quantised matrices keep the file's own blocks.
  // What tells it from other models.
  uint64_t config_digest = 0;
  std::vector<TensorSource> stored = {};
};

/// Renames the tensors, and undoes what llama.cpp's converter did to them, but for one thing:
/// Qwen3.5's value heads stay tiled (see DeltaShape), since a quantised block may span two.
Translated translate(File file);

/// Gives the low-rank updates of such a model's tensors the order of its heads.
void tile_updates(const Config& config, Checkpoint& checkpoint);

}  // namespace tare::gguf
