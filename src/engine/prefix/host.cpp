#include "engine/prefix/host.h"

#include <variant>

#include "core/error.h"

namespace tare {
namespace {

/// For each layer, those by which its keys were rotated just before they were stored.
std::vector<std::vector<float>> key_frequencies(const std::vector<Node>& nodes) {
  std::vector<std::vector<float>> layers;
  for (const Node& node : nodes) {
    if (!is_cache(node) || std::get<op::Groups>(node.op).target != GroupsCall::Target::kKeys) {
      continue;
    }
    const std::vector<Value>& inputs = nodes[node.inputs[0].node].inputs;
    const auto* rotations =
        inputs.size() == 2 ? std::get_if<op::Rotations>(&nodes[inputs[1].node].op) : nullptr;
    layers.push_back(rotations != nullptr ? rotations->frequencies : std::vector<float>());
  }
  return layers;
}

}  // namespace

PrefixHost& PrefixHost::of(Engine& engine) {
  PrefixHost& host = engine.prefix_host();
  host.prepare();
  return host;
}

void PrefixHost::prepare() {
  const std::scoped_lock lock(mutex_);
  if (identity_.model != 0) return;
  if (model_.states().slot_bytes() > 0) {
    fail("this model has recurrent layers (Gated DeltaNet), whose state cannot be saved or sent");
  }
  if (model_.loop_options().pool.cached_pages == 0) {
    fail("prefixes move through the prefix cache, which is turned off");
  }
  loop_
      .send(Errand([this](PagePool&, Loans&) {
        converter_.emplace(model_.backend(), model_.kv());
        identity_ = converter_->identity();
      }))
      .get();
  for (size_t index = 0; auto& frequencies : key_frequencies(digest_.nodes())) {
    prefix::Layer& layer = identity_.layers.at(index++);
    if (2 * std::ssize(frequencies) == layer.head_size) layer.frequencies = std::move(frequencies);
  }
  identity_.model = digest_.compute(model_.backend().threads());
}

}  // namespace tare
