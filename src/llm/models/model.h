// A language model as a graph, with what its files say about generating from it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "llm/models/logits_rules.h"
#include "llm/ops/token_graph.h"
#include "tare/engine.h"

namespace tare {

struct Vision;

/// What generation_config.json sets, within the ranges noted. Whatever it leaves out is empty.
struct GenerationDefaults {
  std::optional<bool> do_sample;
  std::optional<float> temperature;         ///< At least 0.
  std::optional<int> top_k;                 ///< At least 0, which turns it off.
  std::optional<float> top_p;               ///< From 0 to 1.
  std::optional<float> min_p;               ///< From 0 to 1.
  std::optional<float> repetition_penalty;  ///< Above 0.
  std::optional<int> max_new_tokens;        ///< At least 1.
  std::vector<std::string> stop_strings;
  std::shared_ptr<const LogitsRules> rules;  ///< Null if it sets none of those.
};

struct Model {
  TokenGraph graph;    ///< From token ids to logits, or to an embedding for each text.
  std::string family;  ///< The `model_type` of the text model: "llama".
  int vocabulary = 0;
  int context_length = 0;
  DType dtype = DType::kBF16;  ///< That of the embedding, and of the KV cache.
  GenerationDefaults generation;
  /// Those of config.json and generation_config.json, in rising order and inside the vocabulary.
  std::vector<int32_t> end_tokens;
  std::vector<std::string> notes;  ///< Lines for the user.
  // What tells it from other models.
  uint64_t config_digest = 0;
  std::vector<TensorSource> stored = {};  ///< As in its checkpoint, sorted by name.
  bool is_rounded = false;                ///< Whether any is rounded to BF16 as it is read.
  ModelTask task = ModelTask::kGenerate;
  std::vector<std::string> adapters = {};     ///< Their names, by their numbers in the graph.
  std::shared_ptr<const Vision> vision = {};  ///< Null if it takes no images.

  [[nodiscard]] bool pools() const { return task != ModelTask::kGenerate; }
};

struct OpenOptions {
  std::filesystem::path base = {};  ///< What archives of differences need.
  bool to_bf16 = false;             ///< Rounds F32 and F16 tensors as they are read.
  ModelTask task = ModelTask::kAuto;
  std::map<std::string, std::filesystem::path> adapters = {};
  bool merges = false;       ///< Whether the adapters are added into the weights.
  bool takes_images = true;  ///< Whether a vision tower comes with the model, if it has one.
};

/// Opens a Hugging Face folder or a GGUF file. Every weight's name, type and shape is checked. No
/// matrix is read, except to compare a tied head that is stored twice.
Model open_model(const std::filesystem::path& folder, const OpenOptions& options = {});

/// A model with made-up weights, which are the same every time. `shape` is one of
/// random_model_shapes, or the text of a config.json, whose `dtype` (BF16 if it has none) the
/// weights take. That text may set their deviation (`initializer_range`), `eos_token_id` and
/// generation defaults.
Model random_model(std::string_view shape);

}  // namespace tare
