#include "llm/models/decoder.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/error.h"
#include "core/files/untrusted_text.h"
#include "llm/models/vision.h"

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
  sizes.kv_heads = read_kv_heads(config, "num_key_value_heads", sizes.heads, sizes.heads);
  sizes.head_size = read_head_size(config, "head_dim", sizes.hidden / sizes.heads);
  return sizes;
}

int stored_row(const Part& part, int row) {
  if (part.interleaved == 0 || row % part.head_size >= part.interleaved) return row;
  const int within = row % part.head_size;
  const int half = part.interleaved / 2;
  return row - within + within % half * 2 + within / half;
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

Value Decoder::with_images(Value x, int part) {
  const Vision* vision = weights_.vision;
  return vision != nullptr && part < vision->parts ? graph().image_features(x, part) : x;
}

Value Decoder::rope_table(const Rope& rope) {
  model_.context_length = std::max(model_.context_length, rope.stretched_context);
  return graph().rope_table(
      rope.frequencies, rope.scaling,
      weights_.vision != nullptr ? weights_.vision->rope_sections : RopeSections{});
}

Value Decoder::attention(Value x, const std::string& name, const AttentionBlock& block) {
  const int size = sizes_.head_size;
  const int queries = sizes_.heads * size;
  const int keys = sizes_.kv_heads * size;
  const int turned =
      block.is_interleaved && block.rope_table ? graph().width(*block.rope_table) : 0;
  const std::vector<Value> inputs = projections(
      x, name, "qkv", {{"q", queries, size, turned}, {"k", keys, size, turned}, {"v", keys}},
      block.input_bias, block.is_fused);
  const Value attended = attend(inputs[0], inputs[1], inputs[2], name, block);
  return linear(attended, name + ".o_proj", sizes_.hidden, block.output_bias);
}

Value Decoder::attend(Value queries, Value keys, Value values, const std::string& name,
                      const AttentionBlock& block) {
  const int size = graph().width(queries) / sizes_.heads;
  if (block.head_norms || block.whole_norms) {
    queries = norm(queries, name + ".q_norm", block.whole_norms ? graph().width(queries) : size);
    keys = norm(keys, name + ".k_norm", block.whole_norms ? graph().width(keys) : size);
  }
  if (block.rope_table) {
    queries = graph().rope(queries, block.query_table.value_or(*block.rope_table), size);
    keys = graph().rope(keys, *block.rope_table, size);
  }
  std::vector<float> sinks;
  if (block.has_sinks) sinks = read_floats(weights_.get({name + ".sinks", {sizes_.heads}}));
  return graph().attention(
      queries, keys, values,
      {.head_size = size,
       .scale = static_cast<float>(block.scale != 0 ? block.scale : 1 / std::sqrt(size)),
       .window = block.window,
       .cache_type = model_.dtype,
       .cap = static_cast<float>(block.cap),
       .sinks = std::move(sinks),
       .image_span = weights_.vision != nullptr ? weights_.vision->span_in(block.window) : 0});
}

Value Decoder::gated(Value x, const std::string& name, const MlpBlock& block) {
  const int size = block.size != 0 ? block.size : sizes_.intermediate;
  const std::vector<Value> inputs =
      projections(x, name, "gate_up", {{"gate", size}, {"up", size}}, block.bias, block.is_fused);
  return graph().multiply(graph().activate(inputs[0], block.activation), inputs[1]);
}

Value Decoder::mlp(Value x, const std::string& name, const MlpBlock& block) {
  return linear(gated(x, name, block), name + ".down_proj", sizes_.hidden, block.bias);
}

Value Decoder::logits(Value x, std::optional<double> cap, float factor) {
  if (!weights_.has_head()) return norm(x, "norm");
  x = norm(graph().keep_outputs(x), "norm");
  x = graph().linear(x, weights_.head({sizes_.vocabulary, sizes_.hidden}, tied_));
  if (factor != 1) x = graph().scale(x, factor);
  if (!cap) return x;
  x = graph().activate(graph().scale(x, static_cast<float>(1 / *cap)), Activation::kTanh);
  return graph().scale(x, static_cast<float>(*cap));
}

Value Decoder::plain_norm(Value x, int size) {
  const std::vector<float> zeros(size);
  return graph().rms_norm(x, {"zeros", DType::kF32, {size}, std::as_bytes(std::span(zeros))},
                          {norm_options_.epsilon, 1});
}

Value Decoder::norm(Value x, const std::string& name, int size) {
  const float neutral = 1 - norm_options_.weight_offset;
  return graph().rms_norm(x, weights_.get({name + ".weight", {size}, neutral}), norm_options_);
}

Value Decoder::linear(Value x, const std::string& name, int outputs, bool bias) {
  const int inputs = graph().width(x);
  x = graph().linear(x, weights_.get({name + ".weight", {outputs, inputs}}));
  return bias ? graph().add_bias(x, weights_.get({name + ".bias", {outputs}})) : x;
}

std::vector<Value> Decoder::linear_parts(Value x, const std::string& name,
                                         const std::vector<Part>& parts, bool bias, int repeats) {
  int period = 0;
  for (const Part& part : parts) period += part.rows;
  const int outputs = period * repeats;
  const TensorSource matrix = weights_.get({name + ".weight", {outputs, graph().width(x)}});
  std::optional<TensorSource> biases;
  if (bias) {
    biases = weights_.get({name + ".bias", {outputs}});
    biases->shape.push_back(1);
  }
  std::vector<Value> products;
  for (int first = 0; const Part& part : parts) {
    std::vector<int> rows(static_cast<size_t>(part.rows) * repeats);
    for (int i = 0; i < std::ssize(rows); ++i)
      rows[i] = i / part.rows * period + first + stored_row(part, i % part.rows);
    first += part.rows;
    const Value product = graph().linear(
        x, select_rows(matrix, rows, fmt::format("{}[{}]", matrix.name, part.label)));
    products.push_back(biases ? graph().add_bias(product, select_rows(*biases, rows, biases->name))
                              : product);
  }
  return products;
}

std::vector<Value> Decoder::projections(Value x, const std::string& name,
                                        std::string_view fused_label,
                                        const std::vector<Part>& parts, bool bias,
                                        bool is_usually_fused) {
  const auto module = [&](std::string_view label) {
    return fmt::format("{}.{}_proj", name, label);
  };
  const auto has = [&](std::string_view label) {
    return weights_.contains(module(label) + ".weight");
  };
  const bool is_fused =
      has(fused_label) == has(parts[0].label) ? is_usually_fused : has(fused_label);
  if (is_fused) return linear_parts(x, module(fused_label), parts, bias);
  std::vector<Value> products;
  products.reserve(parts.size());
  for (const Part& part : parts) {
    products.push_back(part.interleaved > 0 ? linear_parts(x, module(part.label), {part}, bias)[0]
                                            : linear(x, module(part.label), part.rows, bias));
  }
  return products;
}

std::string layer_name(int layer) { return fmt::format("layers.{}", layer); }

std::optional<double> read_logit_cap(const Config& config) {
  return config.find_number("final_logit_softcapping", {1e-6, 1e9});
}

int read_head_size(const Config& config, std::string_view key, int otherwise) {
  const int size = config.find_integer(key, {2, kMaxHeadSize}).value_or(otherwise);
  if (size < 2 || size > kMaxHeadSize || size % 2 != 0) {
    config.refuse(config.has(key) ? key : "num_attention_heads",
                  fmt::format("a head needs an even size from 2 to {}, and would have {}",
                              kMaxHeadSize, size));
  }
  return size;
}

int read_kv_heads(const Config& config, std::string_view key, int heads, int otherwise) {
  const int count = config.find_integer(key, {1, heads}).value_or(otherwise);
  if (heads % count != 0) config.refuse(key, fmt::format("it must divide the {} heads", heads));
  return count;
}

Activation read_activation(const Config& config, std::string_view key) {
  const std::string name = config.text(key);
  if (name == "silu" || name == "swish") return Activation::kSilu;
  if (name == "gelu_pytorch_tanh" || name == "gelu_new") return Activation::kGeluTanh;
  if (name == "gelu") return Activation::kGelu;
  if (name == "relu") return Activation::kRelu;
  config.refuse(
      key, "the activations that work are silu, swish, relu, gelu, gelu_pytorch_tanh and gelu_new");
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
