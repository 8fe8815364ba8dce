#include "llm/models/model.h"

#include <algorithm>
#include <iterator>
#include <tuple>

#include "core/error.h"
#include "core/files/file.h"
#include "io/checkpoint.h"
#include "io/gguf/translate.h"
#include "io/quantised/modules.h"
#include "llm/models/adapter.h"
#include "llm/models/family.h"
#include "llm/models/generation_config.h"
#include "llm/models/pooling.h"
#include "llm/models/vision.h"
#include "tare/gguf.h"
#include "tare/inspect.h"

namespace tare {
namespace {

namespace fs = std::filesystem;

Config read_model_config(const fs::path& folder) {
  std::error_code error;
  if (!fs::is_directory(folder, error)) {
    if (error) fail("cannot open {}: {}", folder.string(), error.message());
    fail("{} is a file, but a model is GGUF, or a folder with config.json and safetensors",
         folder.string());
  }
  if (is_present(folder / "adapter_config.json")) {
    fail(
        "{} holds an adapter (adapter_config.json): load its base model, and give this as its lora",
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
    const Config config =
        is_gguf(folder) ? gguf::translate(gguf::open(folder)).config : read_model_config(folder);
    std::ignore = Architecture(config).build(weights);
  } catch (const NoWeights::Asked&) {
    return;
  }
}

Model open_model(const fs::path& folder, const OpenOptions& options) {
  const bool to_bf16 = options.to_bf16;
  std::optional<gguf::Translated> file;
  if (is_gguf(folder)) file = gguf::translate(gguf::open(folder));
  const Config config = file ? file->config : read_model_config(folder);
  const Architecture architecture(config);
  const ModelTask task = settle_task(folder, config, architecture.is_encoder(), options.task);
  // Models older than generation_config.json keep its settings in config.json.
  const fs::path generation_file = folder / "generation_config.json";
  const Config generation = is_present(generation_file) ? Config::read(generation_file) : config;

  Checkpoint checkpoint =
      file ? std::move(file->checkpoint) : open_checkpoint(folder, options.base);
  std::vector<TensorSource> stored;
  for (const auto& [name, tensor] : checkpoint.tensors) stored.push_back(tensor);
  if (const auto scheme = read_quantisation(config, folder)) {
    restore_quantised(checkpoint, *scheme, folder.string());
  }
  if (to_bf16) {
    for (auto& [name, tensor] : checkpoint.tensors) tensor = as_bf16(std::move(tensor));
  }
  std::vector<std::string> adapters;
  for (const auto& [name, adapter] : options.adapters) {
    if (name.empty() || adapters.size() == kMaxAdapters)
      fail("adapters need names, and may be up to {}", kMaxAdapters);
    attach_adapter(adapter, static_cast<int>(adapters.size()), checkpoint);
    adapters.push_back(name);
  }
  if (file) gguf::tile_updates(config, checkpoint);
  if (options.merges) merge_updates(checkpoint);

  std::shared_ptr<const Vision> vision;
  std::vector<std::string> notes;
  if (options.takes_images && task == ModelTask::kGenerate && !file) {
    vision = open_vision(folder, config, architecture.text(), checkpoint, notes);
  }

  CheckpointWeights weights(std::move(checkpoint), folder.string(), task == ModelTask::kGenerate);
  weights.vision = vision.get();
  Model model = architecture.build(weights);
  model.vision = std::move(vision);
  std::ranges::move(notes, std::back_inserter(model.notes));
  model.task = task;
  if (model.pools()) add_pooling(folder, config, architecture.is_encoder(), weights, model);
  require_applied(model.graph, weights.updates_taken());
  model.adapters = std::move(adapters);
  model.is_rounded = to_bf16 && std::ranges::any_of(stored, [](const TensorSource& tensor) {
                       return tensor.dtype == DType::kF32 || tensor.dtype == DType::kF16;
                     });
  model.stored = std::move(file ? file->stored : stored);
  if (file) model.config_digest = file->config_digest;
  if (!model.pools()) apply_generation_config(generation, model);
  std::ranges::move(weights.notes(), std::back_inserter(model.notes));
  return model;
}

}  // namespace tare
