#include "models/decoder.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/error.h"
#include "io/untrusted_text.h"

namespace tare {
namespace {

int read_layers(const Config& config) {
  return config.integer("num_hidden_layers", {1, kMaxLayers});
}

Sizes read_sizes(const Config& config) {
  Sizes sizes{
      .vocabulary = config.integer("vocab_size", {1, 1 << 22}),
      .hidden = config.integer("hidden_size", {1, 1 << 16}),
      .intermediate = config.integer("intermediate_size", {1, 1 << 20}),
      .layers = read_layers(config),
      .heads = config.integer("num_attention_heads", {1, 1024}),
  };
  sizes.kv_heads =
      config.find_integer("num_key_value_heads", {1, sizes.heads}).value_or(sizes.heads);
  if (sizes.heads % sizes.kv_heads != 0) {
    config.refuse("num_key_value_heads", fmt::format("it must divide the {} heads", sizes.heads));
  }
  sizes.head_size =
      config.find_integer("head_dim", {2, kMaxHeadSize}).value_or(sizes.hidden / sizes.heads);
  if (sizes.head_size < 2 || sizes.head_size > kMaxHeadSize || sizes.head_size % 2 != 0) {
    config.refuse(config.has("head_dim") ? "head_dim" : "num_attention_heads",
                  fmt::format("a head needs an even size from 2 to {}, and would have {}",
                              kMaxHeadSize, sizes.head_size));
  }
  return sizes;
}

}  // namespace

Decoder::Decoder(const Config& config, WeightStore& weights, float norm_offset)
    : weights_(weights),
      sizes_(read_sizes(config)),
      norm_options_{static_cast<float>(config.number("rms_norm_eps", {0, 1})), norm_offset},
      tied_(config.flag("tie_word_embeddings")) {
  model_.vocabulary = sizes_.vocabulary;
  model_.context_length = config.integer("max_position_embeddings", kContextLengths);
}

Value Decoder::embed() {
  TensorSource table = weights_.embedding({sizes_.vocabulary, sizes_.hidden}, tied_);
  model_.dtype = table.dtype;
  return graph().embed(std::move(table));
}

Value Decoder::rotations(const Rope& rope) {
  model_.context_length = std::max(model_.context_length, rope.stretched_context);
  return graph().rotations(rope.frequencies, rope.amplitude);
}

Value Decoder::attention(Value x, const std::string& name, const AttentionBlock& block) {
  const int size = sizes_.head_size;
  Value queries = linear(x, name + ".q_proj", sizes_.heads * size, block.input_bias);
  Value keys = linear(x, name + ".k_proj", sizes_.kv_heads * size, block.input_bias);
  const Value values = linear(x, name + ".v_proj", sizes_.kv_heads * size, block.input_bias);
  if (block.head_norms) {
    queries = norm(queries, name + ".q_norm", size);
    keys = norm(keys, name + ".k_norm", size);
  }
  queries = graph().rotate(queries, block.rotations);
  keys = graph().rotate(keys, block.rotations);
  const Value attended = graph().attention(
      queries, keys, values,
      {.head_size = size,
       .scale = static_cast<float>(block.scale != 0 ? block.scale : 1 / std::sqrt(size)),
       .window = block.window,
       .cache_type = model_.dtype});
  return linear(attended, name + ".o_proj", sizes_.hidden, block.output_bias);
}

Value Decoder::mlp(Value x, const std::string& name, const MlpBlock& block) {
  const Value gate = linear(x, name + ".gate_proj", sizes_.intermediate, block.bias);
  const Value up = linear(x, name + ".up_proj", sizes_.intermediate, block.bias);
  const Value gated = graph().multiply(graph().activate(gate, block.activation), up);
  return linear(gated, name + ".down_proj", sizes_.hidden, block.bias);
}

Value Decoder::logits(Value x) {
  x = norm(graph().keep_outputs(x), "norm");
  return graph().linear(x, weights_.head({sizes_.vocabulary, sizes_.hidden}, tied_));
}

Value Decoder::norm(Value x, const std::string& name, int size) {
  const float neutral = 1 - norm_options_.weight_offset;
  return graph().rms_norm(x, weights_.get({name + ".weight", {size}, neutral}), norm_options_);
}

Value Decoder::linear(Value x, const std::string& name, int outputs, bool bias) {
  const int inputs = graph().nodes().at(x.node).width;
  x = graph().linear(x, weights_.get({name + ".weight", {outputs, inputs}}));
  return bias ? graph().add_bias(x, weights_.get({name + ".bias", {outputs}})) : x;
}

std::string layer_name(int layer) { return fmt::format("layers.{}", layer); }

Activation read_activation(const Config& config, std::string_view key) {
  const std::string name = config.text(key);
  if (name == "silu" || name == "swish") return Activation::kSilu;
  if (name == "gelu_pytorch_tanh" || name == "gelu_new") return Activation::kGeluTanh;
  config.refuse(key, "the activations that work are silu, swish, gelu_pytorch_tanh and gelu_new");
}

std::vector<int> read_windows(const Config& config, std::optional<int> window,
                              const std::function<bool(int layer)>& slides) {
  const int layers = read_layers(config);
  const std::vector<std::string> types = config.texts("layer_types");
  if (config.has("layer_types") && std::ssize(types) != layers) {
    config.refuse("layer_types", fmt::format("the model has {} layers", layers));
  }
  for (const std::string& type : types) {
    if (type != "full_attention" && type != "sliding_attention") {
      config.refuse("layer_types",
                    quote(type) + " in it is neither full_attention nor sliding_attention");
    }
  }
  std::vector<int> windows(layers);
  for (int layer = 0; layer < layers; ++layer) {
    if (types.empty() ? !slides(layer) : types[layer] == "full_attention") continue;
    if (!window) config.refuse("sliding_window", fmt::format("layer {} needs one in use", layer));
    windows[layer] = *window;
  }
  return windows;
}

std::optional<int> read_window(const Config& config) {
  const auto window = config.find_integer("sliding_window", {1, std::numeric_limits<int>::max()});
  if (!window) return std::nullopt;
  return std::min(*window, kContextLengths.highest);
}

}  // namespace tare
