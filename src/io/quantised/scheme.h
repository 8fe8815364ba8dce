// What a config.json says about how its checkpoint was quantised.
#pragma once

#include <optional>
#include <vector>

#include "io/config.h"

namespace tare {

/// Which modules are quantised, and with which of the settings, is left to their tensors: those say
/// it exactly, where the configuration has patterns over names that differ between libraries.
struct Quantisation {
  enum class Method : uint8_t { kFp8, kAwq, kGptq, kCompressedTensors, kBitsAndBytes, kMxfp4 };

  /// The weights that share a scale.
  struct Block {
    int rows = 1;
    int columns = 0;

    bool operator==(const Block&) const = default;
  };

  Method method = Method::kFp8;
  /// Those that it names. A scale for each row, or for the whole matrix, needs no naming.
  std::vector<Block> blocks = {};
  bool zeros_are_lowered = false;  ///< GPTQ's first format stores each zero point less one.
  bool needs_zeros = false;        ///< Whether no module may lack zero points.
};

/// Empty for a checkpoint that is not quantised. Throws for a scheme or option that Tare lacks.
std::optional<Quantisation> read_quantisation(const Config& config);

/// The same for the config.json of a folder, in which ModelOpt may have written
/// hf_quant_config.json.
std::optional<Quantisation> read_quantisation(const Config& config,
                                              const std::filesystem::path& folder);

}  // namespace tare
