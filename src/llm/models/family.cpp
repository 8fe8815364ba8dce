#include "llm/models/family.h"

#include <fmt/ranges.h>

#include <array>
#include <set>

#include "llm/models/generation_config.h"

namespace tare {

// clang-format off
extern const Family
    kLlama, kSmolLm3, kPhi3, kMistral, kMinistral, kMinistral3, kMixtral,
    kQwen2, kQwen2Moe, kQwen3, kQwen3Moe, kQwen3Next, kQwen35, kQwen35Moe,
    kGemma2, kGemma3, kGemma4, kGemma4Unified,
    kGranite, kGraniteMoe, kGraniteMoeShared, kGraniteMoeHybrid,
    kOlmo2, kOlmo3, kGlm, kGlm4, kGlm4Moe, kDeepseekV2, kDeepseekV3, kGptOss, kGpt2,
    kIdefics3, kSmolVlm, kQwen3Vl,
    kBert, kRoberta, kXlmRoberta;

namespace {

constexpr std::array kFamilies = {
    &kLlama, &kSmolLm3, &kPhi3, &kMistral, &kMinistral, &kMinistral3, &kMixtral,
    &kQwen2, &kQwen2Moe, &kQwen3, &kQwen3Moe, &kQwen3Next, &kQwen35, &kQwen35Moe,
    &kGemma2, &kGemma3, &kGemma4, &kGemma4Unified,
    &kGranite, &kGraniteMoe, &kGraniteMoeShared, &kGraniteMoeHybrid,
    &kOlmo2, &kOlmo3, &kGlm, &kGlm4, &kGlm4Moe, &kDeepseekV2, &kDeepseekV3, &kGptOss, &kGpt2,
    &kIdefics3, &kSmolVlm, &kQwen3Vl,
    &kBert, &kRoberta, &kXlmRoberta};
// clang-format on

const Family& find_family(const Config& config) {
  const std::string type = config.text("model_type");
  // A multimodal model may wrap any of several families.
  for (const Family* family : kFamilies) {
    if (family->multimodal_type == type &&
        config.child("text_config").find_text("model_type") == family->model_type)
      return *family;
  }
  std::set<std::string_view> known;
  for (const Family* family : kFamilies) {
    for (const std::string_view name : {family->model_type, family->multimodal_type}) {
      if (name.empty()) continue;
      if (name == type) return *family;
      known.insert(name);
    }
  }
  config.refuse("model_type", fmt::format("the families that work are {}", fmt::join(known, ", ")));
}

/// Options that any family's configuration may carry, and that would change its results.
void refuse_general_options(const Config& config, const Family& family) {
  if (!family.is_encoder && !config.find_flag("is_causal").value_or(true)) {
    config.refuse("is_causal", "only causal attention works");
  }
  if (!family.has_layer_settings && !config.child("per_layer_config").empty()) {
    config.refuse("per_layer_config", "all layers must have the same settings");
  }
}

}  // namespace

Architecture::Architecture(const Config& config)
    : config_(config),
      family_(find_family(config)),
      is_multimodal_(config.text("model_type") != family_.model_type),
      text_(is_multimodal_ ? config.child("text_config") : config),
      quantisation_(read_quantisation(config)) {
  refuse_general_options(config, family_);
  if (is_multimodal_) {
    if (text_.empty()) config.refuse("text_config", "it must describe the text model");
    refuse_general_options(text_, family_);
    if (text_.find_text("model_type").value_or(std::string(family_.model_type)) !=
        family_.model_type) {
      text_.refuse("model_type", fmt::format("it must be {}", family_.model_type));
    }
  }
  text_ = text_.with_defaults(Config::parse(family_.defaults, "the defaults"));
  // The head belongs to the outer model.
  if (is_multimodal_ && config.has("tie_word_embeddings")) {
    text_ = text_.with_flag("tie_word_embeddings", config.flag("tie_word_embeddings"));
  }
}

Model Architecture::build(WeightStore& weights) const {
  Model model = family_.build(text_, weights);
  model.family = family_.model_type;
  model.config_digest = config_.digest([](std::string_view key) {
    return key.starts_with('_') || key == "transformers_version" || key == "use_cache" ||
           key == "bos_token_id" || key == "eos_token_id";
  });
  add_end_tokens(config_, model);
  add_end_tokens(text_, model);
  if (is_multimodal_ && weights.vision == nullptr)
    model.notes.emplace_back("this model is multimodal: only its text model runs");
  return model;
}

}  // namespace tare
