// BERT, and RoBERTa and XLM-RoBERTa, which number their positions from after the padding token.
#include <cmath>

#include "llm/models/decoder.h"
#include "llm/models/family.h"

namespace tare {
namespace {

class Encoder {
 public:
  Encoder(const Config& config, WeightStore& weights)
      : weights_(weights),
        hidden_(config.integer("hidden_size", {1, 1 << 16})),
        intermediate_(config.integer("intermediate_size", {1, 1 << 20})),
        layers_(config.integer("num_hidden_layers", {1, kMaxLayers})),
        heads_(config.integer("num_attention_heads", {1, 1024})),
        types_(config.integer("type_vocab_size", {1, 1024})),
        positions_(config.integer("max_position_embeddings", kContextLengths)),
        epsilon_(static_cast<float>(config.number("layer_norm_eps", {0, 1}))),
        activation_(read_activation(config, "hidden_act")) {
    model_.vocabulary = config.integer("vocab_size", {1, 1 << 22});
    if (hidden_ % heads_ != 0 || hidden_ / heads_ > kMaxHeadSize) {
      config.refuse("num_attention_heads",
                    "it must divide the hidden size into heads of up to 512");
    }
    if (config.find_text("position_embedding_type").value_or("absolute") != "absolute") {
      config.refuse("position_embedding_type", "only absolute positions work");
    }
    if (config.flag("is_decoder")) config.refuse("is_decoder", "this family runs as an encoder");
  }

  Model build(int padding_token) && {
    Value x = embed(padding_token);
    for (int i = 0; i < layers_; ++i) {
      const std::string layer = "encoder.layer." + std::to_string(i);
      x = output(attention(x, layer + ".attention.self"), x, layer + ".attention.output");
      const Value y = linear(x, layer + ".intermediate.dense", intermediate_);
      x = output(graph().activate(y, activation_), x, layer + ".output");
    }
    for (const char* unused : {"pooler.", "embeddings.position_ids"}) weights_.ignore(unused);
    model_.context_length = positions_ - padding_token - 1;
    return std::move(model_);
  }

  [[nodiscard]] int positions() const { return positions_; }

 private:
  TokenGraph& graph() { return model_.graph; }

  Value embed(int padding_token) {
    using Key = op::Embed::Key;
    const auto table = [&](const std::string& kind, int rows) {
      return weights_.get({"embeddings." + kind + "_embeddings.weight", {rows, hidden_}});
    };
    const TensorSource words = table("word", model_.vocabulary);
    model_.dtype = words.dtype;
    // With only one type, both texts of a pair have it.
    const TensorSource types =
        select_rows(table("token_type", types_), {0, types_ > 1 ? 1 : 0}, "types");
    Value x = graph().embed(words);
    x = graph().add(x, graph().embed(types, {Key::kType}));
    x = graph().add(x,
                    graph().embed(table("position", positions_), {Key::kPosition, padding_token}));
    return norm(x, "embeddings.LayerNorm");
  }

  Value attention(Value x, const std::string& name) {
    const int size = hidden_ / heads_;
    const Value queries = linear(x, name + ".query", hidden_);
    const Value keys = linear(x, name + ".key", hidden_);
    return graph().attention(queries, keys, linear(x, name + ".value", hidden_),
                             {.head_size = size,
                              .scale = static_cast<float>(1 / std::sqrt(size)),
                              .cache_type = model_.dtype,
                              .is_causal = false});
  }

  Value output(Value x, Value residual, const std::string& name) {
    return norm(graph().add(linear(x, name + ".dense", hidden_), residual), name + ".LayerNorm");
  }

  Value linear(Value x, const std::string& name, int outputs) {
    x = graph().linear(x, weights_.get({name + ".weight", {outputs, graph().width(x)}}));
    return graph().add_bias(x, weights_.get({name + ".bias", {outputs}}));
  }

  /// The first checkpoints have TensorFlow's names.
  Value norm(Value x, const std::string& name) {
    const bool is_old = weights_.contains(name + ".gamma");
    const TensorSource gains = weights_.get({name + (is_old ? ".gamma" : ".weight"), {hidden_}, 1});
    return graph().layer_norm(
        x, gains, weights_.get({name + (is_old ? ".beta" : ".bias"), {hidden_}}), epsilon_);
  }

  WeightStore& weights_;
  int hidden_;
  int intermediate_;
  int layers_;
  int heads_;
  int types_;
  int positions_;
  float epsilon_;
  Activation activation_;
  Model model_;
};

Model build_bert(const Config& config, WeightStore& weights) {
  return Encoder(config, weights).build(-1);
}

Model build_roberta(const Config& config, WeightStore& weights) {
  Encoder encoder(config, weights);
  const int padding_token = config.integer("pad_token_id", {0, encoder.positions() - 2});
  return std::move(encoder).build(padding_token);
}

constexpr std::string_view kEncoderDefaults = R"({
  "vocab_size": 30522, "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12,
  "num_attention_heads": 12, "hidden_act": "gelu", "max_position_embeddings": 512,
  "type_vocab_size": 2, "layer_norm_eps": 1e-12, "pad_token_id": 1})";

}  // namespace

extern const Family kBert = {
    .model_type = "bert", .defaults = kEncoderDefaults, .build = build_bert, .is_encoder = true};

extern const Family kRoberta = {.model_type = "roberta",
                                .defaults = kEncoderDefaults,
                                .build = build_roberta,
                                .is_encoder = true};

extern const Family kXlmRoberta = {.model_type = "xlm-roberta",
                                   .defaults = kEncoderDefaults,
                                   .build = build_roberta,
                                   .is_encoder = true};

}  // namespace tare
