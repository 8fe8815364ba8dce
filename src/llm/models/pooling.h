// What turns a text's hidden states into its embedding or its score, as sentence-transformers
// declares it in a model's folder.
#pragma once

#include <filesystem>

#include "io/config.h"
#include "llm/models/model.h"
#include "llm/models/weight_store.h"

namespace tare {

/// The task that `asked` stands for. Throws if the model cannot do it.
ModelTask settle_task(const std::filesystem::path& folder, const Config& config, bool is_encoder,
                      ModelTask asked);

/// Goes on from the hidden states in which the graph ends, as the model's task needs, and shortens
/// its context to the length that the folder declares.
void add_pooling(const std::filesystem::path& folder, const Config& config, bool is_encoder,
                 CheckpointWeights& weights, Model& model);

}  // namespace tare
