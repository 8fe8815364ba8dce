// Qwen3-VL: Qwen3, and a tower that takes images of any size. Qwen3.5 has the same tower, without
// DeepStack. In both decoders, an image's tokens turn by their rows and columns: M-RoPE.
#include <cmath>

#include "llm/models/families/llama.h"
#include "llm/models/vision.h"

namespace tare {
namespace {

constexpr float kEpsilon = 1e-6F;

/// Bilinear, in a square table whose corners are those of the image.
std::vector<WeightedRow> interpolate(const Patch& at, int side) {
  const auto neighbours = [&](int index, int count) {
    const float place =
        static_cast<float>(index * (side - 1)) / static_cast<float>(std::max(count - 1, 1));
    const auto before = static_cast<int>(place);
    const float past = place - static_cast<float>(before);
    return std::to_array<WeightedRow>({{before, 1 - past}, {std::min(before + 1, side - 1), past}});
  };
  std::vector<WeightedRow> corners;
  for (const WeightedRow y : neighbours(at.row, at.rows)) {
    for (const WeightedRow x : neighbours(at.column, at.columns)) {
      corners.push_back({y.row * side + x.row, y.weight * x.weight});
    }
  }
  return corners;
}

RopeSections read_sections(const Config& text, RopeSections usual) {
  const Config rope = text.child(text.has("rope_scaling") ? "rope_scaling" : "rope_parameters");
  if (!rope.has("mrope_section")) return usual;
  const std::vector<int> sections = rope.integers("mrope_section");
  if (sections.size() != 3) rope.refuse("mrope_section", "there are three axes");
  return {sections[1], sections[2]};
}

/// DeepStack takes the results of the `tapped` layers.
void build_tower(const VisionSettings& settings, TowerBuilder& tower, std::vector<int> tapped,
                 Token usual_token, RopeSections usual_sections) {
  Vision& vision = tower.vision;
  const Config config = settings.model.child("vision_config")
                            .with_defaults(Config::parse(R"({
    "depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16,
    "hidden_act": "gelu_pytorch_tanh", "patch_size": 16, "spatial_merge_size": 2,
    "temporal_patch_size": 2, "num_position_embeddings": 2304})",
                                                         "the defaults"));
  const int hidden = read_width(config, "hidden_size");
  const int depth = config.integer("depth", {1, kMaxLayers});
  const VitLayer block{"norm1",
                       {"attn.qkv"},
                       "attn.proj",
                       "norm2",
                       "mlp.linear_fc1",
                       "mlp.linear_fc2",
                       read_heads(config, "num_heads", hidden),
                       read_width(config, "intermediate_size"),
                       read_activation(config, "hidden_act"),
                       kEpsilon};
  vision.patch = config.integer("patch_size", {1, 256});
  vision.merge = config.integer("spatial_merge_size", {1, 64});
  vision.frames = config.integer("temporal_patch_size", {1, 16});
  const int places = config.integer("num_position_embeddings", {1, 1 << 20});
  vision.position_table = tower.weight("visual.pos_embed.weight", {places, hidden});
  vision.position_of = [side = static_cast<int>(std::sqrt(places))](const Patch& at) {
    return interpolate(at, side);
  };
  tower.read_levels(settings.preprocessor, R"({"image_mean": [0.48145466, 0.4578275, 0.40821073],
                                               "image_std": [0.26862954, 0.26130258, 0.27577711]})");
  const auto project = [&](Value x, const std::string& name) {
    x = tower.activate(tower.dense(x, name + ".linear_fc1", tower.width(x)), Activation::kGelu);
    return tower.dense(x, name + ".linear_fc2", read_width(settings.text, "hidden_size"));
  };

  Value x = tower.dense(tower.pixels(), "visual.patch_embed.proj", hidden, true,
                        {3, vision.frames, vision.patch, vision.patch});
  x = tower.add(x, tower.positions());
  const Value angles = tower.angles(hidden / block.heads, config, 10'000);
  std::vector<Value> parts(1);
  for (int i = 0; i < depth; ++i) {
    x = tower.layer(x, "visual.blocks." + std::to_string(i) + ".", block, angles);
    const auto tap = std::ranges::find(tapped, i);
    if (tap == tapped.end()) continue;
    const std::string name = "visual.deepstack_merger_list." + std::to_string(tap - tapped.begin());
    parts.push_back(project(tower.layer_norm(tower.shuffle(x), name + ".norm", kEpsilon), name));
  }
  x = tower.shuffle(tower.layer_norm(x, "visual.merger.norm", kEpsilon));
  parts[0] = project(x, "visual.merger");
  vision.parts = static_cast<int>(parts.size());
  if (vision.parts > 1) tower.join(parts);

  vision.token = vision.stand_in =
      settings.model.find_integer("image_token_id", {0, 1 << 22}).value_or(usual_token);
  vision.rope_sections = read_sections(settings.text, usual_sections);
}

Model build_text(const Config& config, WeightStore& weights) {
  const bool bias = config.flag("attention_bias");
  return build_llama(config, weights,
                     {.attention = {.input_bias = bias, .output_bias = bias, .head_norms = true}});
}

}  // namespace

void build_qwen3_vl_tower(const VisionSettings& settings, TowerBuilder& tower) {
  const Config config = settings.model.child("vision_config");
  const char* key = "deepstack_visual_indexes";
  build_tower(settings, tower, config.has(key) ? config.integers(key) : std::vector{8, 16, 24},
              151655, {20, 20});
}

void build_qwen3_5_tower(const VisionSettings& settings, TowerBuilder& tower) {
  build_tower(settings, tower, {}, 248056, {11, 10});
}

extern const Family kQwen3Vl = {
    .model_type = "qwen3_vl_text",
    .multimodal_type = "qwen3_vl",
    .defaults = R"({
      "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016,
      "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 32,
      "head_dim": 128, "hidden_act": "silu", "max_position_embeddings": 128000,
      "rms_norm_eps": 1e-6, "rope_theta": 500000})",
    .build = build_text,
};

}  // namespace tare
