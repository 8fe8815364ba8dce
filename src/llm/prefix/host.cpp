#include "llm/prefix/host.h"

#include "core/error.h"

namespace tare {
namespace {

/// For each layer, those by which its keys were rotated just before they were stored.
std::vector<std::vector<float>> key_frequencies(const std::vector<Node>& nodes) {
  std::vector<std::vector<float>> layers;
  for (const Node& node : nodes) {
    const auto* write = node.op.as<op::CacheWrite>();
    if (write == nullptr || write->part != kv::Part::kKeys) continue;
    const Node& keys = nodes[node.inputs[0].node];
    layers.push_back(keys.is<op::Rope>() ? nodes[keys.inputs[1].node].vector
                                         : std::vector<float>());
  }
  return layers;
}

}  // namespace

PrefixHost::PrefixHost(const ModelDigest& digest, const Graph& graph, LoadedModel& model,
                       Loop& loop)
    : digest_(digest), frequencies_(key_frequencies(graph.nodes())), model_(model), loop_(loop) {}

PrefixHost& PrefixHost::of(Engine& engine) {
  PrefixHost& host = engine.prefix_host();
  host.prepare();
  return host;
}

void PrefixHost::prepare() {
  const std::scoped_lock lock(mutex_);
  if (identity_.model != 0) return;
  if (model_.loop_options().pool.cached_pages == 0) {
    fail("prefixes move through the prefix cache, which is turned off");
  }
  loop_
      .send(Task([this](PagePool&, Loans&) {
        converter_.emplace(model_.device(), model_.kv());
        identity_ = converter_->identity();
      }))
      .get();
  for (size_t index = 0; const auto& frequencies : frequencies_) {
    prefix::Layer& layer = identity_.layers.at(index++);
    if (2 * std::ssize(frequencies) == layer.head_size) layer.frequencies = frequencies;
  }
  identity_.model = digest_.compute(model_.device().threads());
}

}  // namespace tare
