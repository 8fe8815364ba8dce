#include "llm/models/mixture.h"

#include <algorithm>
#include <utility>

#include "core/error.h"

namespace tare {

MixtureBlock read_mixture(const Config& config, std::string_view count_key,
                          std::string_view size_key) {
  const std::string_view alias =
      count_key == "num_local_experts" ? "num_experts" : "num_local_experts";
  const int experts = config.integer(config.has(alias) ? alias : count_key, {1, kMaxExperts});
  return {.experts = experts,
          .intermediate = config.integer(size_key, {1, 1 << 20}),
          .routing = {.chosen = config.integer("num_experts_per_tok", {1, experts})},
          .activation = read_activation(config, "hidden_act")};
}

MixtureBlock read_deepseek_mixture(const Config& config, bool is_sigmoid, bool has_groups) {
  MixtureBlock block = read_mixture(config, "n_routed_experts", "moe_intermediate_size");
  block.scale = static_cast<float>(config.number("routed_scaling_factor", {0, 1e9}));
  block.shared_size =
      block.intermediate * config.find_integer("n_shared_experts", {0, 1 << 10}).value_or(0);
  RoutingRule& rule = block.routing.rule;
  rule = {is_sigmoid && config.flag("norm_topk_prob"), is_sigmoid};
  if (!has_groups) return block;
  rule.groups = config.integer("n_group", {1, block.experts});
  if (block.experts % rule.groups != 0) config.refuse("n_group", "it must divide the experts");
  rule.chosen_groups = config.integer(
      "topk_group", {ceil_div(block.routing.chosen, block.experts / rule.groups), rule.groups});
  return block;
}

Value add_mixture(Decoder& decoder, WeightStore& weights, Value x, Value y,
                  const std::string& layer, const MixtureBlock& block) {
  TokenGraph& graph = decoder.graph();
  if (const int size = block.shared_size; size > 0) {
    const std::string name =
        layer + (block.gates_shared ? ".mlp.shared_expert" : ".mlp.shared_experts");
    std::optional<Value> score;
    if (block.gates_shared) score = graph.broadcast(decoder.linear(y, name + "_gate", 1), size);
    Value shared = decoder.gated(y, name, {.activation = block.activation, .size = size});
    if (score) shared = graph.multiply(graph.activate(*score, Activation::kSigmoid), shared);
    x = graph.add(x, decoder.linear(shared, name + ".down_proj", graph.width(x)));
  }
  const Value chosen = Mixture(graph, weights, layer, block)(y);
  return graph.add(x, block.scale != 1 ? graph.scale(chosen, block.scale) : chosen);
}

bool has_experts(const Config& config, int layer) {
  return (layer + 1) % config.integer("decoder_sparse_step", {1, kMaxLayers}) == 0 &&
         std::ranges::count(config.integers("mlp_only_layers"), layer) == 0;
}

Mixture::Mixture(TokenGraph& graph, WeightStore& weights, std::string layer, MixtureBlock block)
    : graph_(graph), weights_(weights), layer_(std::move(layer)), block_(std::move(block)) {
  const auto projection = [&](std::initializer_list<std::string_view> modules) {
    return find({"experts.{{}}.{}.weight", "experts.{}", "experts.{}.weight", "{}"}, modules);
  };
  const ExpertNames& usual = block_.usual_names;
  const auto router = find({"{}.weight"}, {"gate", "router", "router.layer", "router.proj"});
  const auto gate = projection({"gate_proj", "w1"});
  const auto up = projection({"up_proj", "w3"});
  names_.router = router.value_or(usual.router);
  names_.down = projection({"down_proj", "w2", "output_linear.weight"}).value_or(usual.down);
  if (gate || up) {
    names_.gate = gate.value_or("experts.{}.gate_proj.weight");
    names_.up = up.value_or("experts.{}.up_proj.weight");
  } else {
    names_.gate = projection({"gate_up_proj", "input_linear.weight"}).value_or(usual.gate);
  }
}

Value Mixture::route(Value x) {
  const TensorSource router =
      weights_.get({name_of(names_.router), {block_.experts, graph_.width(x)}});
  RoutingOptions routing = block_.routing;
  if (routing.rule.is_sigmoid) {
    routing.per_expert =
        read_floats(weights_.get({name_of("mlp.gate.e_score_correction_bias"), {block_.experts}}));
  }
  return graph_.route(graph_.linear(x, router), std::move(routing));
}

Value Mixture::experts(Value x, Value topk) {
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
    return graph_.expert_linear(input, topk, layer_ + ".experts." + role, std::move(experts));
  };
  const Value gate = linear(x, "gate_proj", std::move(gates));
  const Value up = linear(x, "up_proj", std::move(ups));
  const Value gated = graph_.multiply(graph_.activate(gate, block_.activation), up);
  return graph_.combine(linear(gated, "down_proj", matrices(names_.down, hidden, size)), topk);
}

std::optional<std::string> Mixture::find(std::initializer_list<std::string_view> forms,
                                         std::initializer_list<std::string_view> modules) const {
  for (const char* block : {"mlp.", "block_sparse_moe.", "moe.", ""}) {
    for (const std::string_view form : forms) {
      for (const std::string_view module : modules) {
        std::string pattern = block + fmt::format(fmt::runtime(form), module);
        if (weights_.contains(name_of(pattern))) return pattern;
      }
    }
  }
  return std::nullopt;
}

std::string Mixture::name_of(std::string_view pattern, int expert) const {
  return layer_ + "." + fmt::format(fmt::runtime(pattern), expert);
}

std::vector<TensorSource> Mixture::matrices(std::string_view pattern, int rows, int columns) {
  if (pattern.find("{}") != std::string_view::npos) {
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
