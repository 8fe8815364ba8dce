#include "llm/models/model.h"

#include <algorithm>
#include <iterator>
#include <tuple>

#include "core/error.h"
#include "core/files/file.h"
#include "io/checkpoint.h"
#include "io/quantised/modules.h"
#include "llm/models/family.h"
#include "llm/models/generation_config.h"
#include "tare/inspect.h"
#include "io/gguf/translate.h"
#include "tare/gguf.h"

namespace tare {
namespace {

namespace fs = std::filesystem;

Config read_model_config(const fs::path& folder) {
  std::error_code error;
  if (!fs::is_directory(folder, error)) {
    if (error) fail("cannot open {}: {}", folder.string(), error.message());
    fail("{} is a file, but a model is GGUF, or a folder with config.json and safetensors", folder.string());
  }
  if (is_present(folder / "adapter_config.json")) {
    fail("{} holds an adapter (adapter_config.json): merge it into its base model, in a new folder",
         folder.string());
  }
  return Config::read(folder / "config.json");
}

/// Ends a build at its first weight, by when a family has read all of its options.
class NoWeights final : public WeightStore {
 public:
  struct Asked : std::exception {};

  TensorSource get(const WeightRequest& /*request*/) override { throw Asked(); }
  TensorSource embedding(const std::vector<int64_t>& /*shape*/, bool /*tied*/) override {
    throw Asked();
  }
  TensorSource head(const std::vector<int64_t>& /*shape*/, bool /*tied*/) override {
    throw Asked();
  }
};

}  // namespace

void check_config(const fs::path& folder) {
  try {
    NoWeights weights;
    std::ignore = Architecture(read_model_config(folder)).build(weights);
  } catch (const NoWeights::Asked&) {
    return;
  }
}

Model open_model(const fs::path& folder, const fs::path& base, bool to_bf16) {
  std::optional<gguf::Translated> file;
  if (is_gguf(folder)) file = gguf::translate(gguf::open(folder));
  const Config config = file ? file->config : read_model_config(folder);
  const Architecture architecture(config);
  // Models older than generation_config.json keep its settings in config.json.
  const fs::path generation_file = folder / "generation_config.json";
  const Config generation = is_present(generation_file) ? Config::read(generation_file) : config;

  Checkpoint checkpoint = file ? std::move(file->checkpoint) : open_checkpoint(folder, base);
  std::vector<TensorSource> stored;
  for (const auto& [name, tensor] : checkpoint.tensors) stored.push_back(tensor);
  if (const auto& scheme = architecture.quantisation()) {
    restore_quantised(checkpoint, *scheme, folder.string());
  }
  if (to_bf16) {
    for (auto& [name, tensor] : checkpoint.tensors) tensor = as_bf16(std::move(tensor));
  }
  CheckpointWeights weights(std::move(checkpoint), folder.string());
  Model model = architecture.build(weights);
  model.is_rounded = to_bf16 && std::ranges::any_of(stored, [](const TensorSource& tensor) {
                       return tensor.dtype == DType::kF32 || tensor.dtype == DType::kF16;
                     });
  model.stored = std::move(file ? file->stored : stored);
  if (file) model.config_digest = file->config_digest;
  apply_generation_config(generation, model);
  std::ranges::move(weights.notes(), std::back_inserter(model.notes));
  return model;
}

}  // namespace tare
