// GPT-2: learned positions, LayerNorm, an MLP without a gate, and matrices that are stored
// transposed.
#include <cmath>

#include "layouts/recode.h"
#include "llm/models/decoder.h"
#include "llm/models/family.h"

namespace tare {
namespace {

class Gpt2 {
 public:
  Gpt2(const Config& config, WeightStore& weights)
      : weights_(weights),
        hidden_(config.integer("n_embd", {1, 1 << 16})),
        inner_(config.find_integer("n_inner", {1, 1 << 20}).value_or(4 * hidden_)),
        layers_(config.integer("n_layer", {1, kMaxLayers})),
        head_size_(hidden_ / config.integer("n_head", {ceil_div(hidden_, kMaxHeadSize), hidden_})),
        scale_(config.flag("scale_attn_weights") ? 1 / std::sqrt(head_size_) : 1),
        scales_by_layer_(config.flag("scale_attn_by_inverse_layer_idx")),
        is_tied_(config.flag("tie_word_embeddings")),
        epsilon_(static_cast<float>(config.number("layer_norm_epsilon", {0, 1}))),
        activation_(read_activation(config, "activation_function")) {
    model_.vocabulary = config.integer("vocab_size", {1, 1 << 22});
    model_.context_length = config.integer("n_positions", kContextLengths);
    if (head_size_ * config.integer("n_head", {1, hidden_}) != hidden_)
      config.refuse("n_head", "it must divide n_embd");
    if (config.flag("add_cross_attention"))
      config.refuse("add_cross_attention", "that is not supported");
  }

  Model build() && {
    const TensorSource words = weights_.get({"wte.weight", {model_.vocabulary, hidden_}});
    const TensorSource positions = weights_.get({"wpe.weight", {model_.context_length, hidden_}});
    model_.dtype = words.dtype;
    Value x = graph_.embed(words);
    x = graph_.add(x, graph_.embed(positions, {op::Embed::Key::kPosition}));
    for (int i = 0; i < layers_; ++i) {
      const std::string layer = "h." + std::to_string(i);
      x = graph_.add(x, attention(norm(x, layer + ".ln_1"), layer + ".attn", i));
      const Value y = linear(norm(x, layer + ".ln_2"), layer + ".mlp.c_fc", inner_);
      x = graph_.add(x, linear(graph_.activate(y, activation_), layer + ".mlp.c_proj", hidden_));
    }
    x = norm(weights_.has_head() ? graph_.keep_outputs(x) : x, "ln_f");
    if (weights_.has_head()) graph_.linear(x, is_tied_ ? words : weights_.head(words.shape, false));
    return std::move(model_);
  }

 private:
  Value attention(Value x, const std::string& name, int layer) {
    // Older checkpoints store the causal mask.
    for (const char* mask : {".bias", ".masked_bias"}) weights_.ignore(name + mask);
    const std::vector<Value> parts =
        graph_.split(linear(x, name + ".c_attn", 3 * hidden_), {hidden_, hidden_, hidden_});
    x = graph_.attention(parts[0], parts[1], parts[2],
                         {.head_size = head_size_,
                          .scale = static_cast<float>(scale_ / (scales_by_layer_ ? layer + 1 : 1)),
                          .cache_type = model_.dtype});
    return linear(x, name + ".c_proj", hidden_);
  }

  Value linear(Value x, const std::string& name, int outputs) {
    // GGUF has it the right way round already.
    const std::string ready = name + ".weight" + std::string(kTransposed);
    x = graph_.linear(
        x, weights_.contains(ready)
               ? weights_.get({ready, {outputs, graph_.width(x)}})
               : transposed(weights_.get({name + ".weight", {graph_.width(x), outputs}})));
    return graph_.add_bias(x, weights_.get({name + ".bias", {outputs}}));
  }

  Value norm(Value x, const std::string& name) {
    const TensorSource gains = weights_.get({name + ".weight", {hidden_}, 1});
    return graph_.layer_norm(x, gains, weights_.get({name + ".bias", {hidden_}}), epsilon_);
  }

  WeightStore& weights_;
  int hidden_;
  int inner_;
  int layers_;
  int head_size_;
  double scale_;
  bool scales_by_layer_;
  bool is_tied_;
  float epsilon_;
  Activation activation_;
  Model model_;
  TokenGraph& graph_ = model_.graph;
};

Model build_gpt2(const Config& config, WeightStore& weights) {
  return Gpt2(config, weights).build();
}

}  // namespace

extern const Family kGpt2 = {
    .model_type = "gpt2",
    .defaults = R"({
      "vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12,
      "activation_function": "gelu_new", "layer_norm_epsilon": 1e-5, "scale_attn_weights": true,
      "tie_word_embeddings": true})",
    .build = build_gpt2,
};

}  // namespace tare
