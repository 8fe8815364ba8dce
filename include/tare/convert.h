// Trading some of a model's quality for smaller, faster weights, and measuring the cost.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tare/device.h"
#include "tare/error.h"

namespace tare {

enum class LossyFormat : std::uint8_t { kInt8, kInt4, kSparse, kBinary, kNone };

/// The tokens on which a conversion is calibrated, and the others on which it is then measured.
struct CalibrationOptions {
  static constexpr int kMinTextTokens = 32;
  static constexpr int kMaxTokens = 1 << 22;

  /// A tokenized text. Without one, the model samples its own.
  std::optional<std::vector<std::int32_t>> text = {};
  /// What the tokenizer puts before any text, such as a BOS token.
  std::vector<std::int32_t> prefix = {};
  /// The most tokens to calibrate on. Zero rounds plainly, and prunes by magnitude alone.
  int tokens = 4096;
  /// The most tokens to measure on, from the last fifth of a text. Zero measures nothing.
  int held_out_tokens = 1024;
};

struct ConvertOptions {
  LossyFormat format = LossyFormat::kInt8;
  /// For sparse and binary: the share of weights that are pruned, from 0 to 1. By default, a half.
  std::optional<double> sparsity = {};
  /// For sparse: prunes that share of every so many columns, so that 4 gives 2:4. Zero takes rows.
  int block = 0;
  CalibrationOptions calibration = {};
  DeviceOptions device = {};  ///< Where the models run. The result is for any device.
  /// The most bytes of weights to hold on the device. The others are read again whenever they are
  /// used. Zero takes 60% of the free memory.
  std::int64_t resident_bytes = 0;
  /// For a source that was packed as differences from another model: that model.
  std::filesystem::path base = {};
  /// Replaces files that exist. Other files in the destination are kept.
  bool force = false;
  /// Called on the caller's thread with a word for the stage, such as "Calibrating", and how far
  /// that has come. It may throw to stop the work.
  std::function<void(std::string_view stage, std::int64_t done, std::int64_t total)> on_progress =
      {};
  /// The folder of a LoRA adapter, which is first added into the weights. With LossyFormat::kNone
  /// that is all, and the result is a plain safetensors file.
  std::filesystem::path lora = {};
};

/// The converted model beside its source, on tokens that calibration did not see.
struct ConvertedQuality {
  /// From here on, perplexity is up by about two thirds or more.
  static constexpr double kRuinousKl = 0.5;

  int tokens = 0;
  double kl = 0;  ///< Mean nats a token. Infinite if the converted model's logits are not finite.
  double top1_agreement = 0;

  [[nodiscard]] bool is_too_damaged() const { return kl >= kRuinousKl; }
};

struct ConvertReport {
  std::int64_t weights = 0;       ///< In the model's matrices, embedding and head included.
  std::int64_t source_bytes = 0;  ///< Of the source's tensors at their full width.
  std::int64_t held_bytes = 0;    ///< On the device: scales, bitmaps, padding and vectors included.
  std::int64_t stored_bytes = 0;  ///< Of the file, which is entropy coded.
  int calibration_tokens = 0;
  std::optional<ConvertedQuality> quality;
  std::vector<std::string> notes;  ///< Lines for the user.

  [[nodiscard]] double bits_per_weight() const {
    return 8 * static_cast<double>(held_bytes) / static_cast<double>(weights);
  }
};

/// Writes a folder that an Engine loads as it would the source. It appears only when it is whole.
TARE_API ConvertReport convert(const std::filesystem::path& source,
                               const std::filesystem::path& destination,
                               const ConvertOptions& options = {});

}  // namespace tare
