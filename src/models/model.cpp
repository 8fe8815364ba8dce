#include "models/model.h"

#include <algorithm>
#include <iterator>

#include "core/error.h"
#include "io/checkpoint.h"
#include "io/file.h"
#include "models/family.h"
#include "models/generation_config.h"

namespace tare {
namespace {

namespace fs = std::filesystem;

Config read_model_config(const fs::path& folder) {
  std::error_code error;
  if (!fs::is_directory(folder, error)) {
    if (error) fail("cannot open {}: {}", folder.string(), error.message());
    fail("{} is a file, but a model is a folder with config.json and safetensors", folder.string());
  }
  if (is_present(folder / "adapter_config.json")) {
    fail("{} holds an adapter (adapter_config.json): merge it into its base model, in a new folder",
         folder.string());
  }
  return Config::read(folder / "config.json");
}

}  // namespace

Model open_model(const fs::path& folder, const fs::path& base) {
  const Config config = read_model_config(folder);
  const Architecture architecture(config);
  // Models older than generation_config.json keep its settings in config.json.
  const fs::path generation_file = folder / "generation_config.json";
  const Config generation = is_present(generation_file) ? Config::read(generation_file) : config;

  CheckpointWeights weights(open_checkpoint(folder, base), folder.string());
  Model model = architecture.build(weights);
  apply_generation_config(generation, model);
  std::ranges::move(weights.notes(), std::back_inserter(model.notes));
  return model;
}

}  // namespace tare
