// Gemma 4's text model. As in Gemma 3, runs of local layers lie between global ones, which here
// have larger heads. The last layers may read earlier ones' caches, each layer may have an
// embedding of its own, and experts may work beside the MLP.
#include <cmath>
#include <map>

#include "llm/models/families/gemma4_layers.h"
#include "llm/models/family.h"
#include "llm/models/mixture.h"

namespace tare {
namespace {

float root_of(double size) { return static_cast<float>(std::sqrt(size)); }

class Gemma4 {
 public:
  Gemma4(const Config& config, WeightStore& weights)
      : weights_(weights),
        decoder_(config, weights),
        layers_(read_gemma4_layers(config, sizes_)),
        activation_(read_activation(config, "hidden_activation")),
        bias_(config.flag("attention_bias")),
        cap_(read_logit_cap(config)),
        input_size_(config.find_integer("hidden_size_per_layer_input", {0, 1 << 12}).value_or(0)) {
    if (input_size_ > 0) {
      input_ids_ = config.integer("vocab_size_per_layer_input", {sizes_.vocabulary, 1 << 22});
    }
    if (!config.flag("enable_moe_block")) return;
    const int experts = config.integer("num_experts", {1, kMaxExperts});
    const RoutingOptions routing{.chosen = config.integer("top_k_experts", {1, experts})};
    mixture_ = {experts,
                config.integer("moe_intermediate_size", {1, 1 << 20}),
                routing,
                activation_,
                {"router.proj.weight", "experts.gate_up_proj", "", "experts.down_proj"}};
  }

  Model build() && {
    Value x = decoder_.with_images(graph_.scale(decoder_.embed(), root_of(sizes_.hidden)));
    const Value inputs = input_size_ > 0 ? layer_inputs(x) : Value{};
    for (int i = 0; i < sizes_.layers; ++i) {
      const std::string layer = layer_name(i);
      const auto add = [&](Value y, const char* norm) {
        x = graph_.add(x, decoder_.norm(y, layer + norm));
      };
      add(attention(decoder_.norm(x, layer + ".input_layernorm"), layer + ".self_attn", layers_[i]),
          ".post_attention_layernorm");
      add(feed_forward(x, layer, layers_[i]), ".post_feedforward_layernorm");
      if (input_size_ > 0) {
        Value y = decoder_.linear(x, layer + ".per_layer_input_gate", input_size_);
        y = graph_.multiply(graph_.activate(y, activation_),
                            graph_.slice(inputs, i * input_size_, input_size_));
        add(decoder_.linear(y, layer + ".per_layer_projection", sizes_.hidden),
            ".post_per_layer_input_norm");
      }
      x = graph_.scale(x, read_floats(weights_.get({layer + ".layer_scalar", {1}, 1}))[0]);
    }
    decoder_.logits(x, cap_);
    return decoder_.finish();
  }

 private:
  /// Every layer's own input, side by side: an embedding of the token, and a projection of `x`.
  Value layer_inputs(Value x) {
    const int width = sizes_.layers * input_size_;
    const Value embedded =
        graph_.embed(weights_.get({"embed_tokens_per_layer.weight", {input_ids_, width}}));
    x = graph_.scale(decoder_.linear(x, "per_layer_model_projection", width),
                     1 / root_of(sizes_.hidden));
    x = decoder_.norm(x, "per_layer_projection_norm", input_size_);
    return graph_.scale(graph_.add(x, graph_.scale(embedded, root_of(input_size_))), root_of(0.5));
  }

  Value attention(Value x, const std::string& name, const Gemma4Layer& layer) {
    const int size = layer.head_size;
    const auto [entry, is_first] = kinds_.try_emplace(layer.window);
    Kind& kind = entry->second;
    if (is_first) kind.rope_table = decoder_.rope_table(layer.rope);
    Value queries = decoder_.linear(x, name + ".q_proj", sizes_.heads * size, bias_);
    if (layer.shares_cache) {
      queries = graph_.rope(decoder_.norm(queries, name + ".q_norm", size), kind.rope_table);
      x = graph_.attention_like(kind.latest, queries);
      for (const char* unused : {".k_proj.", ".v_proj.", ".k_norm."})
        weights_.ignore(name + unused);
    } else {
      const int width = layer.kv_heads * size;
      const Value keys = decoder_.linear(x, name + ".k_proj", width, bias_);
      const Value values =
          layer.keys_are_values ? keys : decoder_.linear(x, name + ".v_proj", width, bias_);
      x = kind.latest = decoder_.attend(
          queries, keys, decoder_.plain_norm(values, size), name,
          {.rope_table = kind.rope_table, .window = layer.window, .scale = 1, .head_norms = true});
    }
    return decoder_.linear(x, name + ".o_proj", sizes_.hidden, bias_);
  }

  Value feed_forward(Value x, const std::string& name, const Gemma4Layer& layer) {
    const Value dense =
        decoder_.mlp(decoder_.norm(x, name + ".pre_feedforward_layernorm"), name + ".mlp",
                     {.activation = activation_, .size = layer.intermediate});
    if (!mixture_) return dense;
    MixtureBlock block = *mixture_;
    block.routing.per_expert =
        read_floats(weights_.get({name + ".router.per_expert_scale", {block.experts}, 1}));
    Mixture mixture(graph_, weights_, name, block);
    const Value scaled = graph_.rms_norm(
        x, weights_.get({name + ".router.scale", {sizes_.hidden}, 1}), decoder_.norm_options());
    const Value topk = mixture.route(graph_.scale(scaled, 1 / root_of(sizes_.hidden)));
    const Value mixed =
        mixture.experts(decoder_.norm(x, name + ".pre_feedforward_layernorm_2"), topk);
    return graph_.add(decoder_.norm(dense, name + ".post_feedforward_layernorm_1"),
                      decoder_.norm(mixed, name + ".post_feedforward_layernorm_2"));
  }

  /// What the local layers share, or the global ones.
  struct Kind {
    Value rope_table;
    Value latest;  ///< The last attention with a cache of its own.
  };

  WeightStore& weights_;
  Decoder decoder_;
  TokenGraph& graph_ = decoder_.graph();
  const Sizes& sizes_ = decoder_.sizes();
  std::vector<Gemma4Layer> layers_;
  Activation activation_;
  bool bias_;
  std::optional<double> cap_;
  int input_size_;
  int input_ids_ = 0;
  std::optional<MixtureBlock> mixture_;
  std::map<int, Kind> kinds_;  ///< By window.
};

Model build_gemma4(const Config& config, WeightStore& weights) {
  return Gemma4(config, weights).build();
}

}  // namespace

extern const Family kGemma4 = {
    .model_type = "gemma4_text",
    .multimodal_type = "gemma4",
    .defaults = R"({
      "vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216,
      "num_hidden_layers": 30, "num_attention_heads": 8, "num_key_value_heads": 4,
      "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6,
      "tie_word_embeddings": true, "max_position_embeddings": 131072, "sliding_window": 512,
      "vocab_size_per_layer_input": 262144, "hidden_size_per_layer_input": 256})",
    .build = build_gemma4,
    .has_layer_settings = true,
};

/// The same, without inputs for each layer.
extern const Family kGemma4Unified = {
    .model_type = "gemma4_unified_text",
    .multimodal_type = "gemma4_unified",
    .defaults = R"({
      "vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216,
      "num_hidden_layers": 30, "num_attention_heads": 8, "num_key_value_heads": 4,
      "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6,
      "tie_word_embeddings": true, "max_position_embeddings": 262144, "sliding_window": 1024,
      "use_bidirectional_attention": "vision"})",
    .build = build_gemma4,
    .has_layer_settings = true,
};

}  // namespace tare
