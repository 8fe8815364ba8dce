// GGUF's architectures, and their metadata as the config.json of one of Tare's families.
#pragma once

#include <cstdint>
#include <string_view>

#include "io/gguf/file.h"

namespace tare::gguf {

/// Sets of architectures whose tensors llama.cpp's converter treats alike.
enum Trait : uint16_t {
  kPairsRope = 1,    ///< The rows of a query or key head are ordered so that rope turns neighbours.
  kShiftsNorms = 2,  ///< The 1 that the model adds to a norm's weights is stored with them.
  kFusesProjections = 4,  ///< As in transformers. `ffn_up` has the rows of the gate too.
  kGemmaNames = 8,
  kGemma4Names = 16,
  kQwen35Names = 32,
  kGraniteNames = 64,
  kBertNames = 128,
  kGpt2Names = 256,
  kGptOssNames = 512,
  kGlmNames = 1024,
  kDeepseekNames = 2048,
  kQwen2MoeNames = 4096,
};

struct Settings {
  Config config;  ///< With the keys of a generation_config.json too.
  int traits = 0;
  int layers = 0;  ///< Any blocks beyond these predict further tokens, and are not used.
  int head_size = 0;
};

/// Throws if Tare has no family for the file. The family checks the values again.
Settings read_settings(const File& file);

}  // namespace tare::gguf
