#include "io/gguf/translate.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "core/files/untrusted_text.h"
#include "core/slices.h"
#include "io/gguf/architectures.h"
#include "io/gguf/fused.h"

namespace tare::gguf {
namespace {

constexpr int64_t kMaxVector = 1 << 22;
constexpr int64_t kMaxMatrices = 1 << 19;

struct Name {
  std::string_view gguf;
  std::string_view transformers;
  int only_with = 0;  ///< A Trait.
};

constexpr auto kModelNames = std::to_array<Name>({
    {"token_embd.", "model.embeddings.word_embeddings.", kBertNames},
    {"token_types.", "model.embeddings.token_type_embeddings.", kBertNames},
    {"position_embd.", "model.embeddings.position_embeddings.", kBertNames},
    {"token_embd_norm.", "model.embeddings.LayerNorm.", kBertNames},
    {"cls.output.", "classifier.", kBertNames},
    {"cls.", "model.pooler.dense.", kBertNames},

    {"token_embd.", "model.wte.", kGpt2Names},
    {"position_embd.", "model.wpe.", kGpt2Names},
    {"output_norm.", "model.ln_f.", kGpt2Names},

    {"token_embd.weight", "model.embed_tokens.weight"},
    {"output_norm.weight", "model.norm.weight"},
    {"output.weight", "lm_head.weight"},
    {"per_layer_token_embd.weight", "model.embed_tokens_per_layer.weight", kGemma4Names},
    {"per_layer_model_proj.weight", "model.per_layer_model_projection.weight", kGemma4Names},
    {"per_layer_proj_norm.weight", "model.per_layer_projection_norm.weight", kGemma4Names},
    // These are in the configuration.
    {"rope_freqs.weight", ""},
    {"rope_factors_long.weight", ""},
    {"rope_factors_short.weight", ""},
});

/// The first that fits counts. A name that ends in a dot goes on with "weight" or "bias".
constexpr auto kLayerNames = std::to_array<Name>({
    {"ffn_norm.", "pre_feedforward_layernorm.", kGemmaNames},
    {"post_attention_norm.", "post_attention_layernorm.",
     kGemmaNames | kQwen35Names | kGptOssNames | kDeepseekNames},
    {"post_ffw_norm.", "post_feedforward_layernorm.", kGemmaNames},

    {"pre_ffw_norm_2.", "pre_feedforward_layernorm_2.", kGemma4Names},
    {"post_ffw_norm_1.", "post_feedforward_layernorm_1.", kGemma4Names},
    {"post_ffw_norm_2.", "post_feedforward_layernorm_2.", kGemma4Names},
    {"inp_gate.", "per_layer_input_gate.", kGemma4Names},
    {"proj.", "per_layer_projection.", kGemma4Names},
    {"post_norm.", "post_per_layer_input_norm.", kGemma4Names},
    {"layer_output_scale.weight", "layer_scalar", kGemma4Names},
    {"ffn_gate_inp.weight", "router.proj.weight", kGemma4Names},
    {"ffn_gate_inp.scale", "router.scale", kGemma4Names},
    {"ffn_down_exps.scale", "router.per_expert_scale", kGemma4Names},

    {"attn_qkv.", "linear_attn.in_proj_qkv.", kQwen35Names},
    {"attn_gate.", "linear_attn.in_proj_z.", kQwen35Names},
    {"ssm_alpha.", "linear_attn.in_proj_a.", kQwen35Names},
    {"ssm_beta.", "linear_attn.in_proj_b.", kQwen35Names},
    {"ssm_in.", "linear_attn.in_proj_qkvz.", kQwen35Names},
    {"ssm_ba.", "linear_attn.in_proj_ba.", kQwen35Names},
    {"ssm_conv1d.", "linear_attn.conv1d.", kQwen35Names},
    {"ssm_a", "linear_attn.A_log", kQwen35Names},
    {"ssm_dt.bias", "linear_attn.dt_bias", kQwen35Names},
    {"ssm_norm.", "linear_attn.norm.", kQwen35Names},
    {"ssm_out.", "linear_attn.out_proj.", kQwen35Names},
    {"ffn_gate_inp_shexp.", "mlp.shared_expert_gate.", kQwen35Names | kQwen2MoeNames},
    {"ffn_gate_shexp.", "mlp.shared_expert.gate_proj.", kQwen35Names | kQwen2MoeNames},
    {"ffn_up_shexp.", "mlp.shared_expert.up_proj.", kQwen35Names | kQwen2MoeNames},
    {"ffn_down_shexp.", "mlp.shared_expert.down_proj.", kQwen35Names | kQwen2MoeNames},

    {"ffn_gate_inp.weight", "block_sparse_moe.router.layer.weight", kGraniteNames},
    {"ffn_gate_shexp.", "mlp.gate_proj.", kGraniteNames},
    {"ffn_up_shexp.", "mlp.up_proj.", kGraniteNames},
    {"ffn_down_shexp.", "mlp.down_proj.", kGraniteNames},
    {"ssm_in.", "mamba.in_proj.", kGraniteNames},
    {"ssm_conv1d.", "mamba.conv1d.", kGraniteNames},
    {"ssm_a", "mamba.A_log", kGraniteNames},
    {"ssm_d", "mamba.D", kGraniteNames},
    {"ssm_dt.bias", "mamba.dt_bias", kGraniteNames},
    {"ssm_norm.", "mamba.norm.", kGraniteNames},
    {"ssm_out.", "mamba.out_proj.", kGraniteNames},

    {"attn_q.", "attention.self.query.", kBertNames},
    {"attn_k.", "attention.self.key.", kBertNames},
    {"attn_v.", "attention.self.value.", kBertNames},
    {"attn_output.", "attention.output.dense.", kBertNames},
    {"attn_output_norm.", "attention.output.LayerNorm.", kBertNames},
    {"ffn_up.", "intermediate.dense.", kBertNames},
    {"ffn_down.", "output.dense.", kBertNames},
    {"layer_output_norm.", "output.LayerNorm.", kBertNames},

    {"attn_norm.", "ln_1.", kGpt2Names},
    {"attn_qkv.weight", "attn.c_attn.weight^T", kGpt2Names},
    {"attn_qkv.", "attn.c_attn.", kGpt2Names},
    {"attn_output.weight", "attn.c_proj.weight^T", kGpt2Names},
    {"attn_output.", "attn.c_proj.", kGpt2Names},
    {"ffn_norm.", "ln_2.", kGpt2Names},
    {"ffn_up.weight", "mlp.c_fc.weight^T", kGpt2Names},
    {"ffn_up.", "mlp.c_fc.", kGpt2Names},
    {"ffn_down.weight", "mlp.c_proj.weight^T", kGpt2Names},
    {"ffn_down.", "mlp.c_proj.", kGpt2Names},

    {"attn_sinks.weight", "self_attn.sinks", kGptOssNames},
    {"ffn_gate_inp.", "mlp.router.", kGptOssNames},
    {"ffn_gate_up_exps.bias", "mlp.experts.gate_up_proj_bias", kGptOssNames},
    {"ffn_down_exps.bias", "mlp.experts.down_proj_bias", kGptOssNames},

    {"post_attention_norm.", "post_self_attn_layernorm.", kGlmNames},
    {"post_ffw_norm.", "post_mlp_layernorm.", kGlmNames},

    {"attn_q_a.", "self_attn.q_a_proj.", kDeepseekNames},
    {"attn_q_a_norm.", "self_attn.q_a_layernorm.", kDeepseekNames},
    {"attn_q_b.", "self_attn.q_b_proj.", kDeepseekNames},
    {"attn_kv_a_mqa.", "self_attn.kv_a_proj_with_mqa.", kDeepseekNames},
    {"attn_kv_a_norm.", "self_attn.kv_a_layernorm.", kDeepseekNames},
    {"attn_kv_b.", "self_attn.kv_b_proj.", kDeepseekNames},
    {"attn_k_b.weight", "self_attn.k_b_proj", kDeepseekNames},
    {"attn_v_b.weight", "self_attn.v_b_proj", kDeepseekNames},
    {"exp_probs_b.bias", "mlp.gate.e_score_correction_bias", kDeepseekNames},
    {"ffn_gate_shexp.", "mlp.shared_experts.gate_proj.", kDeepseekNames},
    {"ffn_up_shexp.", "mlp.shared_experts.up_proj.", kDeepseekNames},
    {"ffn_down_shexp.", "mlp.shared_experts.down_proj.", kDeepseekNames},

    {"attn_norm.", "input_layernorm."},
    {"attn_q.", "self_attn.q_proj."},
    {"attn_k.", "self_attn.k_proj."},
    {"attn_v.", "self_attn.v_proj."},
    {"attn_qkv.", "self_attn.qkv_proj."},
    {"attn_q_norm.", "self_attn.q_norm."},
    {"attn_k_norm.", "self_attn.k_norm."},
    {"attn_output.", "self_attn.o_proj."},
    {"ffn_norm.", "post_attention_layernorm."},
    {"ffn_gate.", "mlp.gate_proj."},
    {"ffn_up.", "mlp.gate_up_proj.", kFusesProjections | kGlmNames},
    {"ffn_up.", "mlp.up_proj."},
    {"ffn_down.", "mlp.down_proj."},
    {"ffn_gate_inp.weight", "mlp.gate.weight"},
    {"ffn_gate_exps.weight", "mlp.experts.gate_proj"},
    {"ffn_up_exps.weight", "mlp.experts.up_proj"},
    {"ffn_gate_up_exps.weight", "mlp.experts.gate_up_proj"},
    {"ffn_down_exps.weight", "mlp.experts.down_proj"},
});

std::optional<std::string> look_up(std::span<const Name> table, std::string_view name, int traits) {
  for (const auto& [from, to, only_with] : table) {
    if ((only_with != 0 && (only_with & traits) == 0) || !name.starts_with(from)) continue;
    const std::string_view rest = name.substr(from.size());
    if (from.ends_with('.') ? rest == "weight" || rest == "bias" : rest.empty()) {
      return fmt::format("{}{}", to, rest);
    }
  }
  return std::nullopt;
}

/// Empty if the tensor is not needed, and nothing if it is unknown.
std::optional<std::string> transformers_name(std::string_view name, const Settings& settings) {
  constexpr std::string_view kBlock = "blk.";
  if (!name.starts_with(kBlock)) return look_up(kModelNames, name, settings.traits);
  const size_t dot = std::min(name.find('.', kBlock.size()), name.size() - 1);
  int layer = -1;
  std::from_chars(name.data() + kBlock.size(), name.data() + name.size(), layer);
  if (layer >= settings.layers) return "";
  const auto inner = look_up(kLayerNames, name.substr(dot + 1), settings.traits);
  if (!inner || layer < 0) return std::nullopt;
  const char* layers = (settings.traits & kBertNames) != 0   ? "encoder.layer"
                       : (settings.traits & kGpt2Names) != 0 ? "h"
                                                             : "layers";
  return fmt::format("model.{}.{}.{}", layers, layer, *inner);
}

TensorSource with_floats(const TensorSource& like, std::vector<float> values) {
  const auto kept = std::make_shared<const std::vector<float>>(std::move(values));
  return {like.name, DType::kF32, like.shape, [kept](int64_t offset, std::span<std::byte> into) {
            std::copy_n(std::as_bytes(std::span(*kept)).begin() + offset, into.size(),
                        into.begin());
          }};
}

/// Item i of the last dimension becomes what item order[i] was.
TensorSource select_columns(const TensorSource& source, std::span<const int> order) {
  const std::vector<float> values = read_floats(source);
  std::vector<float> selected(values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    selected[i] = values[i - i % order.size() + order[i % order.size()]];
  }
  return with_floats(source, std::move(selected));
}

/// Seen as matrices of [`rows`, `columns`] runs of `run` items, `order` has each transposed.
void transpose_runs(std::span<int> order, int rows, int columns, int run = 1) {
  const std::vector<int> before(order.begin(), order.end());
  const int size = rows * columns;
  for (int i = 0; i < std::ssize(order); ++i) {
    const int place = i / run % size;
    order[i] = before[i + (place % rows * columns + place / rows - place) * run];
  }
}

std::vector<int> identity_order(int64_t count) {
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

/// Takes tensors that have been renamed. One of the wrong shape is left for the family to refuse.
class Restorer {
 public:
  Restorer(const Settings& settings, std::string origin)
      : settings_(settings), origin_(std::move(origin)) {}

  TensorSource operator()(TensorSource tensor) const {
    const std::string_view name = tensor.name;
    const auto has = [&](std::string_view part) { return name.find(part) != name.npos; };
    if ((settings_.traits & kPairsRope) != 0 && (has(".q_proj.") || has(".k_proj.")))
      return unpair(tensor);
    if ((settings_.traits & kShiftsNorms) != 0 && has("norm.weight") && !has(".linear_attn.")) {
      return map(tensor, [](float weight) { return weight - 1; });
    }
    // The converter makes matrices of these vectors.
    if ((has(".mamba.A_log") || has(".mamba.D") || has(".mamba.norm.")) &&
        tensor.encoding.is_plain()) {
      tensor.shape = {tensor.elements()};
    }
    if (has(".A_log")) return map(tensor, [](float rate) { return std::log(-rate); });
    // The converter drops dimensions of 1.
    if (has(".conv1d.weight") && tensor.encoding.is_plain())
      tensor.shape.insert(tensor.shape.end() - 1, 1);
    if (has(".shared_expert_gate.") || has("classifier.weight") || has("token_type_"))
      return flatten(std::move(tensor));
    return tensor;
  }

 private:
  void require_vector(const TensorSource& tensor) const {
    if (tensor.shape.size() != 1 || tensor.shape[0] > kMaxVector) {
      fail("{}: {} must be a vector of up to {} plain numbers", origin_, tensor.name, kMaxVector);
    }
  }

  [[nodiscard]] TensorSource map(const TensorSource& tensor, float (*change)(float)) const {
    require_vector(tensor);
    std::vector<float> values = read_floats(tensor);
    std::ranges::transform(values, values.begin(), change);
    return with_floats(tensor, std::move(values));
  }

  /// Rows 2i and 2i + 1 of each head go to row i of its two halves.
  [[nodiscard]] TensorSource unpair(const TensorSource& tensor) const {
    const int size = settings_.head_size;
    const int64_t rows = tensor.shape[0];
    if (size < 2 || size % 2 != 0 || rows % size != 0 || rows > kMaxVector) return tensor;
    std::vector<int> order = identity_order(rows);
    transpose_runs(order, size / 2, 2);
    if (tensor.shape.size() == 2) return select_rows(tensor, std::move(order), tensor.name);
    require_vector(tensor);
    return select_columns(tensor, order);
  }

  const Settings& settings_;
  std::string origin_;
};

/// Keys that do not bear on the model's results, or only on how it is stored.
bool is_description(std::string_view key) {
  return key.starts_with("general.") || key.starts_with("tokenizer.") ||
         key.starts_with("split.") || key.starts_with("quantize.");
}

}  // namespace

Translated translate(File file) {
  const std::string origin = file.metadata.origin();
  const Settings settings = read_settings(file);
  const Restorer restore(settings, origin);
  Translated model{
      settings.config, {.settings = "its metadata"}, file.metadata.digest(is_description)};
  TensorMap& tensors = model.checkpoint.tensors;
  for (const auto& [name, tensor] : file.tensors) model.stored.push_back(tensor);
  if ((settings.traits & kGptOssNames) != 0) interleave_gates(file);
  for (auto& [stored_name, tensor] : separate_projections(file, settings.traits)) {
    const std::optional<std::string> name = transformers_name(stored_name, settings);
    if (!name) {
      fail("{} has the tensor {}, which is no part of the {} models that Tare runs", origin,
           quote(stored_name), settings.config.text("model_type"));
    }
    if (name->empty()) continue;
    tensor.name = *name;
    if (!name->ends_with("_proj") || file.shapes.at(stored_name).size() != 3) {
      tensors[*name] = restore(std::move(tensor));
      continue;
    }
    const std::vector<int64_t>& shape = file.shapes.at(stored_name);
    if (std::ssize(tensors) + shape[0] > kMaxMatrices) {
      fail("{} has over {} matrices in its experts, which is the limit", origin, kMaxMatrices);
    }
    for (int64_t i = 0; i < shape[0]; ++i) {
      const std::string part = part_name(*name, i);
      tensors[part] = slice_rows(flatten(tensor), i * shape[1], shape[1], part);
    }
  }
  return model;
}

void tile_updates(const Config& config, Checkpoint& checkpoint) {
  if (!config.flag("linear_tiled_heads")) return;
  const int key_heads = config.integer("linear_num_key_heads", {1, 1024});
  const int heads = config.integer("linear_num_value_heads", {1, 1024});
  const int head_size = config.integer("linear_value_head_dim", {1, 1024});
  // The value heads are the last of the `count` rows or columns.
  const auto tiled = [&](int64_t count, int size) {
    std::vector<int> order = identity_order(count);
    if (heads % key_heads == 0 && int64_t{heads} * size <= count) {
      transpose_runs(std::span(order).last(int64_t{heads} * size), key_heads, heads / key_heads,
                     size);
    }
    return order;
  };
  for (auto& [name, tensor] : checkpoint.tensors) {
    if (name.find(".linear_attn.") == name.npos) continue;
    const bool has_one_row_a_head = name.ends_with("_a.weight") || name.ends_with("_b.weight");
    for (LowRankUpdate& update : tensor.updates) {
      if (name.ends_with("out_proj.weight")) {
        update.down = std::make_shared<TensorSource>(
            select_columns(*update.down, tiled(tensor.shape[1], head_size)));
      } else {
        update.up = std::make_shared<TensorSource>(
            select_rows(*update.up, tiled(tensor.shape[0], has_one_row_a_head ? 1 : head_size),
                        update.up->name));
      }
    }
  }
}

}  // namespace tare::gguf
