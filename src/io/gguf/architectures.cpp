// The facts are those of llama.cpp's convert_hf_to_gguf.py, and of the defaults of its loader.
#include "io/gguf/architectures.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <limits>
#include <nlohmann/json.hpp>

#include "core/error.h"

namespace tare::gguf {
namespace {

using nlohmann::json;

constexpr Range<int> kSizes = {1, std::numeric_limits<int>::max()};
constexpr Range<int> kSizesOrZero = {0, kSizes.highest};
constexpr Range<int> kLayerCounts = {1, 1 << 10};
constexpr Range<int> kHeadCounts = {1, 1 << 12};
constexpr Range<double> kNumbers = {0, std::numeric_limits<float>::max()};
constexpr int64_t kMaxRopePairs = 1 << 12;

/// GGUF's key, and transformers'.
using Keys = std::initializer_list<std::pair<std::string_view, const char*>>;

/// Builds the config.json. Its own keys lack the architecture's name, with which GGUF's begin.
class Translation {
 public:
  Translation(const File& file, std::string_view architecture)
      : file_(file),
        metadata_(file.metadata),
        prefix_(std::string(architecture) + "."),
        layers(size("block_count", kLayerCounts) -
               find_size("nextn_predict_layers", {0, kLayerCounts.highest}).value_or(0)),
        hidden(size("embedding_length")),
        heads(size("attention.head_count", kHeadCounts)),
        head_size(find_size("attention.key_length", {1, 1 << 16}).value_or(hidden / heads)) {
    if (layers < 1) refuse("nextn_predict_layers", "that leaves no layer");
    config = {{"num_hidden_layers", layers},
              {"hidden_size", hidden},
              {"num_attention_heads", heads},
              {"num_key_value_heads", of_layer("attention.head_count_kv", 0).value_or(heads)},
              {"head_dim", head_size},
              {"max_position_embeddings", size("context_length")},
              {"vocab_size", rows_of("token_embd.weight")},
              {"tie_word_embeddings", !has_tensor("output.weight")},
              {"attention_bias", has_tensor("blk.0.attn_output.bias")},
              {"mlp_bias", has_tensor("blk.0.ffn_down.bias")},
              {"is_causal", metadata_.find_flag(prefix_ + "attention.causal").value_or(true)},
              {"rope_parameters", rope()}};
    if (architecture != "bert" && architecture != "gpt2")
      config["rms_norm_eps"] = epsilon("attention.layer_norm_rms_epsilon");
    if (const auto size = of_layer("feed_forward_length", 0)) config["intermediate_size"] = *size;
    copy({{"expert_count", "num_experts"},
          {"expert_used_count", "num_experts_per_tok"},
          {"expert_feed_forward_length", "moe_intermediate_size"},
          {"expert_shared_feed_forward_length", "shared_expert_intermediate_size"},
          {"rope.scaling.original_context_length", "original_max_position_embeddings"},
          {"attention.sliding_window", "sliding_window"},
          {"final_logit_softcapping", "final_logit_softcapping"}},
         config);
  }

  [[nodiscard]] std::optional<int> find_size(std::string_view key,
                                             Range<int> range = kSizes) const {
    return metadata_.find_integer(prefix_ + std::string(key), range);
  }
  [[nodiscard]] int size(std::string_view key, Range<int> range = kSizes) const {
    return metadata_.integer(prefix_ + std::string(key), range);
  }
  [[nodiscard]] std::optional<double> find_number(std::string_view key) const {
    return metadata_.find_number(prefix_ + std::string(key), kNumbers);
  }

  [[nodiscard]] std::optional<bool> find_flag(std::string_view key) const {
    return metadata_.find_flag(prefix_ + std::string(key));
  }

  [[nodiscard]] double epsilon(std::string_view key) const {
    return metadata_.number(prefix_ + std::string(key), {0, 1});
  }

  /// Of a key that has one number for all layers, or one for each.
  [[nodiscard]] std::optional<int> of_layer(std::string_view key, int layer) const {
    const std::string name = prefix_ + std::string(key);
    const std::vector<Config> items = layer_items(name);
    if (items.empty()) return std::nullopt;
    return items[std::min<size_t>(layer, items.size() - 1)].integer(name, kSizesOrZero);
  }

  /// For each layer, `set` or `unset` by its flag in a list. Null if there is no such list.
  [[nodiscard]] json by_flags(std::string_view key, const json& set, const json& unset) const {
    const std::string name = prefix_ + std::string(key);
    const std::vector<Config> items = layer_items(name);
    if (std::ssize(items) < std::max(layers, 2)) return nullptr;
    json list;
    for (int i = 0; i < layers; ++i) list.push_back(items[i].flag(name) ? set : unset);
    return list;
  }

  /// GGUF writes a zero for what a model lacks.
  void copy(Keys keys, json& into) const {
    for (const auto& [from, to] : keys) {
      if (const double value = find_number(from).value_or(0); value != 0) into[to] = value;
    }
  }

  [[noreturn]] void refuse(std::string_view key, std::string_view objection) const {
    metadata_.refuse(prefix_ + std::string(key), objection);
  }

  [[nodiscard]] bool has_tensor(const std::string& name) const {
    return file_.tensors.contains(name);
  }
  [[nodiscard]] int64_t rows_of(const std::string& name) const { return tensor(name).shape[0]; }

 private:
  [[nodiscard]] std::vector<Config> layer_items(const std::string& name) const {
    if (metadata_.count(name) > kLayerCounts.highest)
      metadata_.refuse(name, "there are fewer layers");
    return metadata_.items(name);
  }

  [[nodiscard]] const TensorSource& tensor(const std::string& name) const {
    if (!has_tensor(name)) fail("{} lacks the weight {}", metadata_.origin(), name);
    return file_.tensors.at(name);
  }

  [[nodiscard]] json rope_factors(const std::string& name) const {
    if (tensor(name).elements() > kMaxRopePairs || !tensor(name).encoding.is_plain()) {
      fail("{}: {} must be up to {} plain numbers", metadata_.origin(), name, kMaxRopePairs);
    }
    return read_floats(tensor(name));
  }

  [[nodiscard]] json rope() const {
    const std::string kind = metadata_.find_text(prefix_ + "rope.scaling.type").value_or("linear");
    json rope = {{"rope_type", kind == "none" ? "default" : kind}, {"rope_theta", 10'000}};
    if (kind == "linear") rope["factor"] = 1;
    copy({{"rope.freq_base", "rope_theta"},
          {"rope.scale_linear", "factor"},
          {"rope.scaling.factor", "factor"},
          {"rope.scaling.yarn_attn_factor", "attention_factor"},
          {"rope.scaling.yarn_beta_fast", "beta_fast"},
          {"rope.scaling.yarn_beta_slow", "beta_slow"}},
         rope);
    rope["truncate"] = metadata_.find_flag(prefix_ + "rope.scaling.yarn_truncate").value_or(true);
    if (const int rotated = find_size("rope.dimension_count").value_or(head_size);
        rotated < head_size) {
      rope["partial_rotary_factor"] = (rotated + 0.5) / head_size;  // The product is rounded down.
    }
    if (has_tensor("rope_freqs.weight")) rope["divisors"] = rope_factors("rope_freqs.weight");
    if (has_tensor("rope_factors_long.weight")) {
      rope["rope_type"] = "longrope";
      rope["long_factor"] = rope_factors("rope_factors_long.weight");
      rope["short_factor"] = rope_factors("rope_factors_short.weight");
      rope["attention_factor"] = find_number("rope.scaling.attn_factor").value_or(1);
    }
    return rope;
  }

  const File& file_;
  const Config& metadata_;
  std::string prefix_;

 public:
  const int layers;
  const int hidden;
  const int heads;
  const int head_size;
  json config;
};

/// Mistral and Mixtral have Llama's name, and lose their sliding window.
void add_llama(Translation& model) {
  if (model.config.contains("num_experts")) model.config["model_type"] = "mixtral";
}

void add_smollm3(Translation& model) {
  model.config["no_rope_layers"] = model.by_flags("attention.rope_pattern", 1, 0);
}

void add_granite_factors(Translation& model) {
  model.copy({{"attention.scale", "attention_multiplier"},
              {"embedding_scale", "embedding_multiplier"},
              {"residual_scale", "residual_multiplier"},
              {"logit_scale", "logits_scaling"},
              {"expert_shared_feed_forward_length", "shared_intermediate_size"}},
             model.config);
}

/// Granite's files use this key to say whether there is any rope.
constexpr std::string_view kGraniteRotates = "rope.scaling.finetuned";

/// A hybrid model that has no layer of Mamba-2 is written as one of the other two kinds.
void add_granite(Translation& model) {
  add_granite_factors(model);
  if (!model.find_flag(kGraniteRotates).value_or(true)) {
    model.refuse(kGraniteRotates, "only a hybrid Granite works without rope");
  }
  if (model.config.contains("num_experts")) model.config["model_type"] = "granitemoeshared";
}

/// A layer without KV heads is one of Mamba-2.
void add_granite_hybrid(Translation& model) {
  add_granite_factors(model);
  json& config = model.config;
  model.copy({{"ssm.conv_kernel", "mamba_d_conv"},
              {"ssm.state_size", "mamba_d_state"},
              {"ssm.group_count", "mamba_n_groups"},
              {"ssm.time_step_rank", "mamba_n_heads"}},
             config);
  config["mamba_expand"] = static_cast<double>(model.size("ssm.inner_size")) / model.hidden;
  config["num_local_experts"] = model.find_size("expert_count", kSizesOrZero).value_or(0);
  if (model.find_flag(kGraniteRotates).value_or(true)) config["position_embedding_type"] = "rope";
  for (int i = 0; i < model.layers; ++i) {
    const int kv_heads = model.of_layer("attention.head_count_kv", i).value_or(model.heads);
    const auto has_bias = [&](const char* module) {
      return model.has_tensor(fmt::format("blk.{}.{}.bias", i, module));
    };
    config["layer_types"].push_back(kv_heads > 0 ? "attention" : "mamba");
    if (kv_heads > 0) {
      config["num_key_value_heads"] = kv_heads;
      config["attention_bias"] = has_bias("attn_output");
    } else {
      config["mamba_conv_bias"] = has_bias("ssm_conv1d");
      config["mamba_proj_bias"] = has_bias("ssm_in");
    }
  }
}

/// The file has the weight of YaRN's denominator. Its numerator's is the same in these families.
void add_mscale(Translation& model, double unit) {
  if (const auto weight = model.find_number("rope.scaling.yarn_log_multiplier")) {
    model.config["rope_parameters"].update(
        {{"mscale", *weight / unit}, {"mscale_all_dim", *weight / unit}});
  }
}

void add_mistral3(Translation& model) {
  const auto growth = model.find_number("attention.temperature_scale");
  if (!growth) return;
  model.config["model_type"] = "ministral3";
  json& rope = model.config["rope_parameters"];
  rope["llama_4_scaling_beta"] = *growth;
  rope["original_max_position_embeddings"] = model.size("rope.scaling.original_context_length");
  add_mscale(model, 1);
}

void add_olmo(Translation& model) {
  json& config = model.config;
  if (!config.contains("sliding_window")) return;
  config["model_type"] = "olmo3";
  config["layer_types"] =
      model.by_flags("attention.sliding_window_pattern", "sliding_attention", "full_attention");
  const json global = config["rope_parameters"];
  config["rope_parameters"] = {{"full_attention", global},
                               {"sliding_attention", {{"rope_theta", global["rope_theta"]}}}};
}

void add_glm(Translation& model) {
  model.config["attention_bias"] =
      model.has_tensor("blk.0.attn_q.bias") || model.has_tensor("blk.0.attn_qkv.bias");
  model.config["partial_rotary_factor"] = 1;  // Unless the rope's parameters have one.
}

void add_shared_experts(Translation& model) {
  json& config = model.config;
  config.update(
      {{"n_routed_experts", model.size("expert_count")},
       {"n_shared_experts", model.find_size("expert_shared_count", kSizesOrZero).value_or(0)},
       {"first_k_dense_replace",
        model.find_size("leading_dense_block_count", kSizesOrZero).value_or(0)},
       {"routed_scaling_factor", model.find_number("expert_weights_scale").value_or(1)},
       {"norm_topk_prob", model.find_flag("expert_weights_norm").value_or(false)},
       {"n_group", model.find_size("expert_group_count").value_or(1)},
       {"topk_group", model.find_size("expert_group_used_count").value_or(1)}});
}

void add_glm_moe(Translation& model) {
  add_glm(model);
  add_shared_experts(model);
  model.config["use_qk_norm"] = model.has_tensor("blk.0.attn_q_norm.weight");
}

/// Older files have the sizes of a whole head where newer ones have those of the latent.
void add_deepseek(Translation& model) {
  constexpr int kSigmoid = 2;
  add_shared_experts(model);
  add_mscale(model, 0.1);
  json& config = model.config;
  const auto of_head = [&](const std::string& key) {
    return model.find_size(key + "_mla").value_or(model.size(key));
  };
  const int turned = model.size("rope.dimension_count");
  if (model.find_size("expert_gating_func") == kSigmoid) config["model_type"] = "deepseek_v3";
  config["rope_parameters"].erase("partial_rotary_factor");
  config.update({{"head_dim", turned},
                 {"qk_rope_head_dim", turned},
                 {"qk_nope_head_dim", of_head("attention.key_length") - turned},
                 {"v_head_dim", of_head("attention.value_length")},
                 {"kv_lora_rank", model.size("attention.kv_lora_rank")},
                 {"q_lora_rank", nullptr},
                 {"topk_method", "group_limited_greedy"}});
  model.copy({{"attention.q_lora_rank", "q_lora_rank"}}, config);
}

void add_gpt2(Translation& model) {
  model.config.update({{"n_embd", model.hidden},
                       {"n_layer", model.layers},
                       {"n_head", model.heads},
                       {"n_positions", model.rows_of("position_embd.weight")},
                       {"n_inner", model.rows_of("blk.0.ffn_up.weight")},
                       {"layer_norm_epsilon", model.epsilon("attention.layer_norm_epsilon")}});
}

/// Files that do not say are those of the published models, whose ramp is not truncated.
void add_gpt_oss(Translation& model) {
  model.config["rope_parameters"]["truncate"] =
      model.find_flag("rope.scaling.yarn_truncate").value_or(false);
}

void add_qwen2_moe(Translation& model) {
  model.config["qkv_bias"] =
      model.has_tensor("blk.0.attn_q.bias") || model.has_tensor("blk.0.attn_qkv.bias");
}

void add_qwen3_moe(Translation& model) { model.config["norm_topk_prob"] = true; }

void add_qwen35(Translation& model) {
  json& config = model.config;
  model.copy({{"ssm.conv_kernel", "linear_conv_kernel_dim"},
              {"ssm.state_size", "linear_key_head_dim"},
              {"full_attention_interval", "full_attention_interval"}},
             config);
  const int value_heads = model.size("ssm.time_step_rank", kHeadCounts);
  config["linear_num_key_heads"] = model.size("ssm.group_count", kHeadCounts);
  config["linear_num_value_heads"] = value_heads;
  config["linear_value_head_dim"] = model.size("ssm.inner_size") / value_heads;
  config["linear_tiled_heads"] = true;
  config["layer_types"] =
      model.by_flags("attention.recurrent_layers", "linear_attention", "full_attention");
}

void add_qwen3_next(Translation& model) {
  add_qwen35(model);
  model.config["linear_tiled_heads"] = false;
}

void add_gemma(Translation& model) {
  json& config = model.config;
  const char* pattern = "attention.sliding_window_pattern";
  config["layer_types"] = model.by_flags(pattern, "sliding_attention", "full_attention");
  if (config["layer_types"].is_null()) {
    config["sliding_window_pattern"] =
        config.contains("sliding_window") ? model.find_size(pattern).value_or(6) : 1;
  }
  const json local = {{"rope_theta", model.find_number("rope.freq_base_swa").value_or(10'000)}};
  config["rope_parameters"] = {{"full_attention", config["rope_parameters"]},
                               {"sliding_attention", local}};
}

/// The file does not give the scale. Only the model of 27B, which has 46 layers, differs from the
/// usual.
void add_gemma2(Translation& model) {
  model.copy({{"attn_logit_softcapping", "attn_logit_softcapping"}}, model.config);
  model.config["query_pre_attn_scalar"] =
      model.layers == 46 ? model.hidden / model.heads : model.head_size;
}

void add_gemma3(Translation& model) {
  add_gemma(model);
  // The file does not say. Only the model of 27B, which has 62 layers, differs from the usual.
  model.config["query_pre_attn_scalar"] =
      model.layers == 62 ? model.hidden / model.heads : model.head_size;
}

void add_gemma4(Translation& model) {
  add_gemma(model);
  json& config = model.config;
  if (config["layer_types"].is_null()) {
    model.refuse("attention.sliding_window_pattern", "it must have a flag for each layer");
  }
  config["head_dim"] = model.size("attention.key_length_swa");
  for (int i = model.layers - 1; i >= 0; --i) {
    const int kv_heads = model.of_layer("attention.head_count_kv", i).value_or(model.heads);
    if (config["layer_types"][i] == "sliding_attention") {
      config["num_key_value_heads"] = kv_heads;
      continue;
    }
    config["per_layer_config"][std::to_string(i)] = {{"head_dim", model.head_size},
                                                     {"num_key_value_heads", kv_heads}};
    // The first such layer decides: the last may share a cache, and so have no values at all.
    config["attention_k_eq_v"] = model.has_tensor(fmt::format("blk.{}.attn_q.weight", i)) &&
                                 !model.has_tensor(fmt::format("blk.{}.attn_v.weight", i));
  }
  config["use_double_wide_mlp"] = model.of_layer("feed_forward_length", model.layers - 1) !=
                                  model.of_layer("feed_forward_length", 0);
  config["enable_moe_block"] = config.contains("num_experts");
  config["hidden_size_per_layer_input"] = 0;
  model.copy({{"attention.shared_kv_layers", "num_kv_shared_layers"},
              {"embedding_length_per_layer_input", "hidden_size_per_layer_input"},
              {"expert_used_count", "top_k_experts"}},
             config);
  if (config["hidden_size_per_layer_input"] != 0) {
    config["vocab_size_per_layer_input"] = model.rows_of("per_layer_token_embd.weight");
  }
}

/// RoBERTa and XLM-RoBERTa have this name too, and their positions are renumbered from 0.
void add_bert(Translation& model) {
  json& config = model.config;
  config["layer_norm_eps"] = model.epsilon("attention.layer_norm_epsilon");
  config["type_vocab_size"] = model.rows_of("token_types.weight");
  config.erase("is_causal");
  if (model.has_tensor("cls.output.weight")) {
    config["architectures"] = {"BertForSequenceClassification"};
    config["id2label"] = {{"0", "score"}};
  }
}

void add_pooling_mode(Translation& model) {
  constexpr auto kModes =
      std::to_array<const char*>({nullptr, "mean", "cls", "lasttoken", nullptr});
  if (const char* mode = kModes.at(model.find_size("pooling_type", {0, 4}).value_or(0))) {
    model.config["gguf_pooling"]["pooling_mode"] = mode;
  }
}

struct Architecture {
  std::string_view name;
  std::string_view model_type;
  int traits = 0;
  void (*add)(Translation& model) = nullptr;  ///< What only this one has.
};

constexpr auto kArchitectures = std::to_array<Architecture>({
    {"llama", "llama", kPairsRope, add_llama},
    {"smollm3", "smollm3", kPairsRope, add_smollm3},
    {"granite", "granite", kPairsRope | kGraniteNames, add_granite},
    {"granitemoe", "granitemoe", kPairsRope | kGraniteNames, add_granite},
    {"granitehybrid", "granitemoehybrid", kPairsRope | kGraniteNames, add_granite_hybrid},
    {"qwen2", "qwen2"},
    {"qwen3", "qwen3"},
    {"qwen3moe", "qwen3_moe", 0, add_qwen3_moe},
    {"qwen35", "qwen3_5_text", kShiftsNorms | kQwen35Names, add_qwen35},
    {"qwen35moe", "qwen3_5_moe_text", kShiftsNorms | kQwen35Names, add_qwen35},
    {"qwen3next", "qwen3_next", kShiftsNorms | kQwen35Names, add_qwen3_next},
    {"gemma3", "gemma3_text", kShiftsNorms | kGemmaNames, add_gemma3},
    {"gemma4", "gemma4_text", kGemmaNames | kGemma4Names, add_gemma4},
    {"phi3", "phi3", kFusesProjections},
    {"gemma2", "gemma2", kShiftsNorms | kGemmaNames, add_gemma2},
    {"mistral3", "llama", kPairsRope, add_mistral3},
    {"olmo2", "olmo2", kGemmaNames, add_olmo},
    {"qwen2moe", "qwen2_moe", kQwen2MoeNames, add_qwen2_moe},
    {"glm4", "glm4", kGlmNames, add_glm},
    {"glm4moe", "glm4_moe", kDeepseekNames, add_glm_moe},
    {"deepseek2", "deepseek_v2", kDeepseekNames, add_deepseek},
    {"gpt-oss", "gpt_oss", kGptOssNames, add_gpt_oss},
    {"gpt2", "gpt2", kGpt2Names | kFusesProjections, add_gpt2},
    {"bert", "bert", kBertNames, add_bert},
});

const Architecture& find_architecture(const Config& metadata) {
  const char* key = "general.architecture";
  const auto* found = std::ranges::find(kArchitectures, metadata.text(key), &Architecture::name);
  if (found != kArchitectures.end()) return *found;
  std::vector<std::string_view> known(kArchitectures.size());
  std::ranges::transform(kArchitectures, known.begin(), &Architecture::name);
  metadata.refuse(key, fmt::format("the architectures that work are {}", fmt::join(known, ", ")));
}

/// GGUF keeps few of a model's end tokens, so the others are known by their spelling.
std::vector<int> end_tokens(const Config& metadata) {
  constexpr int kNormal = 1;
  constexpr auto kSpellings = std::to_array<std::string_view>(
      {"<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>",
       "<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>",
       "<|observation|>"});
  std::vector<int> ids;
  for (const char* name : {"eos", "eot", "eom"}) {
    // Some files have 2^32 - 1 for none.
    const auto id = metadata.find_number(fmt::format("tokenizer.ggml.{}_token_id", name), kNumbers);
    if (id && *id < kSizes.highest) ids.push_back(static_cast<int>(*id));
  }
  const std::vector<std::string> tokens = metadata.texts("tokenizer.ggml.tokens");
  const std::vector<int> types = metadata.integers("tokenizer.ggml.token_type");
  // In Harmony it ends only one of a turn's messages.
  const std::string_view spared =
      metadata.text("general.architecture") == "gpt-oss" ? "<|end|>" : "";
  for (int id = 0; id < std::min(std::ssize(tokens), std::ssize(types)); ++id) {
    if (types[id] != kNormal && tokens[id] != spared &&
        std::ranges::count(kSpellings, tokens[id]) > 0)
      ids.push_back(id);
  }
  return ids;
}

void add_generation(const Config& metadata, json& config) {
  for (const auto& [from, to] : Keys{{"temp", "temperature"},
                                     {"top_k", "top_k"},
                                     {"top_p", "top_p"},
                                     {"min_p", "min_p"},
                                     {"penalty_repeat", "repetition_penalty"}}) {
    const auto value = metadata.find_number(fmt::format("general.sampling.{}", from), {-1, 1e9});
    if (value) config[to] = *value;
  }
  if (config.contains("temperature")) config["do_sample"] = true;
  config["eos_token_id"] = end_tokens(metadata);
  if (const char* key = "tokenizer.ggml.suppress_tokens"; metadata.has(key)) {
    config["suppress_tokens"] = metadata.integers(key);
  }
}

}  // namespace

Settings read_settings(const File& file) {
  const Architecture& architecture = find_architecture(file.metadata);
  Translation model(file, architecture.name);
  model.config["model_type"] = architecture.model_type;
  if (architecture.add != nullptr) architecture.add(model);
  add_pooling_mode(model);
  add_generation(file.metadata, model.config);
  return {{std::make_shared<const json>(std::move(model.config)),
           file.metadata.origin() + ", in the terms of config.json"},
          architecture.traits,
          model.layers,
          model.head_size};
}

}  // namespace tare::gguf
