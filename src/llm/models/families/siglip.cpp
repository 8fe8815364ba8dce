// SigLIP's vision transformer, which takes squares of one size, and the two ways in which its
// patches become tokens: SmolVLM's (and Idefics3's) pixel shuffle, and Gemma 3's average.
#include <cmath>

#include "layouts/recode.h"
#include "llm/models/decoder.h"
#include "llm/models/family.h"
#include "llm/models/vision.h"

namespace tare {
namespace {

float epsilon_of(const Config& config) {
  return static_cast<float>(config.number("layer_norm_eps", {0, 1}));
}

/// `sizes` are the model's own defaults.
Config siglip_config(const VisionSettings& settings, std::string_view sizes) {
  constexpr std::string_view kShared = R"({
    "intermediate_size": 3072, "num_hidden_layers": 12, "image_size": 224,
    "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6})";
  return settings.model.child("vision_config")
      .with_defaults(Config::parse(sizes, "the defaults"))
      .with_defaults(Config::parse(kShared, "the defaults"));
}

Value siglip(const VisionSettings& settings, const Config& config, const std::string& prefix,
             TowerBuilder& tower) {
  Vision& vision = tower.vision;
  const int hidden = read_width(config, "hidden_size");
  const VitLayer block{"layer_norm1",
                       {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"},
                       "self_attn.out_proj",
                       "layer_norm2",
                       "mlp.fc1",
                       "mlp.fc2",
                       read_heads(config, "num_attention_heads", hidden),
                       read_width(config, "intermediate_size"),
                       read_activation(config, "hidden_act"),
                       epsilon_of(config)};
  vision.patch = config.integer("patch_size", {1, 256});
  vision.side = config.integer("image_size", {vision.patch, 8192});
  const int64_t grid = vision.side / vision.patch;
  vision.position_table =
      tower.weight(prefix + "embeddings.position_embedding.weight", {grid * grid, hidden});
  vision.position_of = [](const Patch& at) {
    return std::vector<WeightedRow>{{at.row * at.columns + at.column}};
  };
  tower.read_levels(settings.preprocessor, R"({"image_mean": 0.5, "image_std": 0.5})");

  Value x = tower.dense(tower.pixels(), prefix + "embeddings.patch_embedding", hidden, true,
                        {3, vision.patch, vision.patch});
  x = tower.add(x, tower.positions());
  for (int i = 0; i < config.integer("num_hidden_layers", {1, kMaxLayers}); ++i) {
    x = tower.layer(x, prefix + "encoder." + layer_name(i) + ".", block);
  }
  return tower.layer_norm(x, prefix + "post_layernorm", block.epsilon);
}

}  // namespace

void build_smolvlm_tower(const VisionSettings& settings, TowerBuilder& tower) {
  Vision& vision = tower.vision;
  const Config config = siglip_config(
      settings, R"({"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32})");
  const Value x = siglip(settings, config, "vision_model.", tower);
  vision.merge = settings.model.find_integer("scale_factor", {1, 64}).value_or(2);
  if (vision.side / vision.patch % vision.merge != 0) {
    settings.model.refuse("scale_factor", "it must divide the patches along a side");
  }
  tower.dense(tower.shuffle(x), "connector.modality_projection.proj",
              read_width(settings.text, "hidden_size"), false);
  vision.token = vision.stand_in =
      settings.model.find_integer("image_token_id", {0, 1 << 22}).value_or(128257);
}

void build_gemma3_tower(const VisionSettings& settings, TowerBuilder& tower) {
  Vision& vision = tower.vision;
  const Config config = siglip_config(
      settings, R"({"hidden_size": 768, "num_attention_heads": 12, "patch_size": 16})");
  const bool is_nested = tower.has("vision_tower.vision_model.post_layernorm.weight");
  Value x =
      siglip(settings, config, is_nested ? "vision_tower.vision_model." : "vision_tower.", tower);
  vision.span = settings.model.find_integer("mm_tokens_per_image", {1, 4096}).value_or(256);
  const auto tokens = static_cast<int>(std::sqrt(vision.span));
  if (tokens * tokens != vision.span || vision.side / vision.patch % tokens != 0) {
    settings.model.refuse("mm_tokens_per_image", "they must be a square that divides the patches");
  }
  vision.merge = vision.side / vision.patch / tokens;

  const std::string name = "multi_modal_projector.mm_";
  const int hidden = tower.width(x);
  x = tower.rms_norm(tower.average(x), tower.weight(name + "soft_emb_norm.weight", {hidden}),
                     {epsilon_of(config), 1});
  tower.linear(x, transposed(tower.weight(name + "input_projection_weight",
                                          {hidden, read_width(settings.text, "hidden_size")})));
  const char* key = settings.model.has("image_token_id") ? "image_token_id" : "image_token_index";
  vision.token = vision.stand_in = settings.model.find_integer(key, {0, 1 << 22}).value_or(262144);
}

extern const Family kLlama;
extern const Family kIdefics3 = {kLlama.model_type, "idefics3", kLlama.defaults, kLlama.build};
extern const Family kSmolVlm = {kLlama.model_type, "smolvlm", kLlama.defaults, kLlama.build};

}  // namespace tare
