// LoRA adapters, as PEFT saves them.
#pragma once

#include <filesystem>
#include <set>
#include <string>

#include "io/checkpoint.h"
#include "tare/graph.h"

namespace tare {

constexpr int kMaxAdapters = 1024;

/// Gives the checkpoint's matrices the updates of the adapter in `folder`, under that number.
/// Throws if it is for another base, or uses anything but plain or rank-stabilised LoRA.
void attach_adapter(const std::filesystem::path& folder, int number, Checkpoint& checkpoint);

/// Replaces each matrix that has updates by its sum with them, which is computed as it is read.
void merge_updates(Checkpoint& checkpoint);

/// Throws unless each of these `down` factors has come to a plain product of the graph.
void require_applied(const Graph& graph, std::set<std::string> factors);

}  // namespace tare
