// Gemma 4's vision tower, whose layers are like its decoder's, and whose products may be clipped.
// The unified models have no layers there: a token is a projection of its pixels.
#include <cmath>

#include "llm/models/decoder.h"
#include "llm/models/vision.h"

namespace tare {
namespace {

constexpr std::string_view kPlainLevels =
    R"({"do_normalize": false, "image_mean": 0, "image_std": 1})";

Config tower_config(const VisionSettings& settings) {
  return settings.model.child("vision_config")
      .with_defaults(Config::parse(R"({
    "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16,
    "num_attention_heads": 12, "num_key_value_heads": 12, "head_dim": 64,
    "hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6, "pooling_kernel_size": 3,
    "patch_size": 16, "position_embedding_size": 10240, "mm_embed_dim": 3840,
    "mm_posemb_size": 1120})",
                                   "the defaults"));
}

/// What both kinds have. The tables of positions have `places` rows for each axis.
void describe(const VisionSettings& settings, int places, Vision& vision) {
  vision.channels_last = true;
  vision.most_tokens =
      settings.preprocessor.find_integer("max_soft_tokens", {1, 4096}).value_or(280);
  if (vision.most_tokens * vision.merge > places) {
    settings.preprocessor.refuse("max_soft_tokens", "the model has too few positions for them");
  }
  vision.token = settings.model.find_integer("image_token_id", {0, 1 << 22}).value_or(258880);
  const int vocabulary = settings.text.integer("vocab_size", {1, 1 << 22});
  vision.stand_in = settings.text.find_integer("pad_token_id", {0, vocabulary - 1}).value_or(0);
  vision.span = settings.text.has("use_bidirectional_attention") ? vision.most_tokens : 0;
  vision.spans_need_window = true;
}

class Gemma4Tower {
 public:
  Gemma4Tower(const Config& config, TowerBuilder& tower) : config_(config), tower_(tower) {
    // A head's halves turn apart: the first by the column, and the second by the row. In this
    // order, queries and keys have the pairs of Vision::kAngles, and the same products.
    for (const int quarter : {2, 0, 3, 1}) {
      for (int i = 0; i < size_ / 4; ++i) order_.push_back(quarter * size_ / 4 + i);
    }
  }

  Value layer(Value x, const std::string& name, Value angles) {
    const int hidden = tower_.width(x);
    const int heads = config_.integer("num_attention_heads", {1, 1024});
    const int kv_heads = read_kv_heads(config_, "num_key_value_heads", heads, heads);
    Value y = norm(x, name + "input_layernorm");
    const Value queries = tower_.rope(rotating(y, name + "self_attn.q", heads), angles);
    const Value keys = tower_.rope(rotating(y, name + "self_attn.k", kv_heads), angles);
    y = tower_.plain_norm(clipped(y, name + "self_attn.v_proj", kv_heads * size_), size_, epsilon_);
    y = clipped(tower_.attend(queries, keys, y, size_, 1), name + "self_attn.o_proj", hidden);
    x = tower_.add(x, norm(y, name + "post_attention_layernorm"));

    const int intermediate = read_width(config_, "intermediate_size");
    y = norm(x, name + "pre_feedforward_layernorm");
    const Value gate = tower_.activate(clipped(y, name + "mlp.gate_proj", intermediate),
                                       read_activation(config_, "hidden_activation"));
    y = tower_.multiply(gate, clipped(y, name + "mlp.up_proj", intermediate));
    y = clipped(y, name + "mlp.down_proj", hidden);
    return tower_.add(x, norm(y, name + "post_feedforward_layernorm"));
  }

 private:
  Value norm(Value x, const std::string& name) {
    return tower_.rms_norm(x, tower_.weight(name + ".weight", {tower_.width(x)}), {epsilon_});
  }

  /// With its outputs in the order of `rows`, if there are any.
  Value clipped(Value x, const std::string& name, int outputs, const std::vector<int>& rows = {}) {
    const auto clip = [&](Value y, const std::string& side) {
      if (!config_.flag("use_clipped_linears")) return y;
      const auto bound = [&](const char* end) {
        return read_floats(tower_.weight(name + side + end, {}))[0];
      };
      return tower_.clamp(y, bound("_min"), bound("_max"));
    };
    TensorSource matrix = tower_.weight(name + ".linear.weight", {outputs, tower_.width(x)});
    if (!rows.empty()) matrix = select_rows(matrix, rows, matrix.name);
    return clip(tower_.linear(clip(x, ".input"), matrix), ".output");
  }

  /// The normalised queries or keys.
  Value rotating(Value x, const std::string& name, int heads) {
    std::vector<int> rows(static_cast<size_t>(heads) * size_);
    for (int i = 0; i < std::ssize(rows); ++i) rows[i] = i - i % size_ + order_[i % size_];
    TensorSource gains = tower_.weight(name + "_norm.weight", {size_});
    gains.shape.push_back(1);
    return tower_.rms_norm(clipped(x, name + "_proj", heads * size_, rows),
                           select_rows(gains, order_, gains.name), {epsilon_});
  }

  const Config& config_;
  TowerBuilder& tower_;
  int size_ = read_head_size(config_, "head_dim", 0);
  float epsilon_ = static_cast<float>(config_.number("rms_norm_eps", {0, 1}));
  std::vector<int> order_;
};

void project(Value x, const VisionSettings& settings, TowerBuilder& tower) {
  const auto epsilon = static_cast<float>(tower_config(settings).number("rms_norm_eps", {0, 1}));
  const char* nested = "embed_vision.multimodal_embedder.embedding_projection";
  tower.dense(
      tower.plain_norm(x, tower.width(x), epsilon),
      tower.has(nested + std::string(".weight")) ? nested : "embed_vision.embedding_projection",
      read_width(settings.text, "hidden_size"), false);
}

}  // namespace

void build_gemma4_tower(const VisionSettings& settings, TowerBuilder& tower) {
  Vision& vision = tower.vision;
  const Config config = tower_config(settings);
  const int hidden = read_width(config, "hidden_size");
  const int places = read_width(config, "position_embedding_size");
  vision.patch = config.integer("patch_size", {1, 256});
  vision.merge = config.integer("pooling_kernel_size", {1, 64});
  describe(settings, places, vision);
  vision.position_table =
      tower.weight("vision_tower.patch_embedder.position_embedding_table", {2, places, hidden});
  vision.position_of = [places](const Patch& at) {
    return std::vector<WeightedRow>{{at.column}, {places + at.row}};
  };
  tower.read_levels(settings.preprocessor, kPlainLevels);
  for (auto& channel : vision.levels) {
    for (float& level : channel) level = 2 * (level - 0.5F);
  }

  Value x = tower.dense(tower.pixels(), "vision_tower.patch_embedder.input_proj", hidden, false);
  x = tower.add(x, tower.positions());
  const Value angles = tower.angles(read_head_size(config, "head_dim", 0), config, 100);
  Gemma4Tower blocks(config, tower);
  for (int i = 0; i < config.integer("num_hidden_layers", {1, kMaxLayers}); ++i) {
    x = blocks.layer(x, "vision_tower.encoder." + layer_name(i) + ".", angles);
  }
  x = tower.average(x, static_cast<float>(std::sqrt(hidden)));
  if (config.flag("standardize")) {
    x = tower.add(x, tower.constant(x, tower.weight("vision_tower.std_bias", {hidden}), -1));
    x = tower.multiply(x, tower.constant(x, tower.weight("vision_tower.std_scale", {hidden})));
  }
  project(x, settings, tower);
}

void build_gemma4_unified_tower(const VisionSettings& settings, TowerBuilder& tower) {
  constexpr float kEpsilon = 1e-5F;
  Vision& vision = tower.vision;
  const Config config = tower_config(settings);
  const int hidden = read_width(config, "mm_embed_dim");
  const int places = read_width(config, "mm_posemb_size");
  vision.patch =
      config.integer("patch_size", {1, 64}) * config.integer("pooling_kernel_size", {1, 8});
  describe(settings, places, vision);
  const std::string name =
      tower.has("vision_embedder.pos_embedding") ? "vision_embedder." : "embed_vision.";
  vision.position_table = tower.weight(name + "pos_embedding", {places, 2, hidden});
  vision.position_of = [](const Patch& at) {
    return std::vector<WeightedRow>{{2 * at.column}, {2 * at.row + 1}};
  };
  tower.read_levels(settings.preprocessor, kPlainLevels);

  Value x = tower.layer_norm(tower.pixels(), name + "patch_ln1", kEpsilon);
  x = tower.layer_norm(tower.dense(x, name + "patch_dense", hidden), name + "patch_ln2", kEpsilon);
  x = tower.layer_norm(tower.add(x, tower.positions()), name + "pos_norm", kEpsilon);
  project(x, settings, tower);
}

}  // namespace tare
