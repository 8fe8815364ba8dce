#include "models/mixture.h"

#include <algorithm>
#include <utility>

#include "core/error.h"

namespace tare {

MixtureBlock read_mixture(const Config& config, std::string_view count_key,
                          std::string_view size_key, std::span<const ExpertNames> spellings) {
  const std::string_view alias = count_key == "num_experts" ? "num_local_experts" : "num_experts";
  const int experts = config.integer(config.has(alias) ? alias : count_key, {1, kMaxExperts});
  return {.experts = experts,
          .intermediate = config.integer(size_key, {1, 1 << 20}),
          .routing = {.chosen = config.integer("num_experts_per_tok", {1, experts})},
          .activation = read_activation(config, "hidden_act"),
          .spellings = spellings};
}

Mixture::Mixture(TokenGraph& graph, WeightStore& weights, std::string layer, MixtureBlock block)
    : graph_(graph), weights_(weights), layer_(std::move(layer)), block_(std::move(block)) {
  names_ = *std::find_if(
      block_.spellings.begin(), block_.spellings.end() - 1, [&](const ExpertNames& names) {
        return weights_.contains(name_of(names.gate)) || weights_.contains(name_of(names.down));
      });
}

Value Mixture::route(Value x) {
  const TensorSource router =
      weights_.get({name_of(names_.router), {block_.experts, graph_.width(x)}});
  return graph_.route(graph_.linear(x, router), block_.routing);
}

Value Mixture::experts(Value x, Value choices) {
  const int hidden = graph_.width(x);
  const int size = block_.intermediate;
  std::vector<TensorSource> gates;
  std::vector<TensorSource> ups;
  if (names_.up.empty()) {
    for (const TensorSource& both : matrices(names_.gate, 2 * size, hidden)) {
      gates.push_back(slice_rows(both, 0, size, both.name));
      ups.push_back(slice_rows(both, size, size, both.name));
    }
  } else {
    gates = matrices(names_.gate, size, hidden);
    ups = matrices(names_.up, size, hidden);
  }
  const auto linear = [&](Value input, const char* role, std::vector<TensorSource> experts) {
    return graph_.expert_linear(input, choices, layer_ + ".experts." + role, std::move(experts));
  };
  const Value gate = linear(x, "gate_proj", std::move(gates));
  const Value up = linear(x, "up_proj", std::move(ups));
  const Value gated = graph_.multiply(graph_.activate(gate, block_.activation), up);
  return graph_.mix(linear(gated, "down_proj", matrices(names_.down, hidden, size)), choices);
}

std::string Mixture::name_of(std::string_view pattern, int expert) const {
  return layer_ + "." + fmt::format(fmt::runtime(pattern), expert);
}

std::vector<TensorSource> Mixture::matrices(std::string_view pattern, int rows, int columns) {
  if (!names_.up.empty()) {
    std::vector<TensorSource> each;
    each.reserve(block_.experts);
    for (int i = 0; i < block_.experts; ++i) {
      each.push_back(weights_.get({name_of(pattern, i), {rows, columns}}));
    }
    return each;
  }
  return weights_.get_stack({name_of(pattern), {block_.experts, rows, columns}});
}

}  // namespace tare
