#include "tare/random_model.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "core/error.h"
#include "core/files/file.h"
#include "core/files/untrusted_text.h"
#include "core/random_tensor.h"
#include "io/safetensors.h"
#include "llm/models/family.h"
#include "llm/models/generation_config.h"

namespace tare {
namespace {

struct Shape {
  std::string_view name;
  std::string_view config;
};

constexpr auto kShapes = std::to_array<Shape>({
    {"llama-1b", R"({
  "architectures": ["LlamaForCausalLM"], "model_type": "llama", "torch_dtype": "bfloat16",
  "vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16,
  "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 64, "rms_norm_eps": 1e-05,
  "tie_word_embeddings": true, "max_position_embeddings": 131072, "rope_theta": 500000.0,
  "rope_scaling": {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0,
                   "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
}
)"},
    {"llama-8b", R"({
  "architectures": ["LlamaForCausalLM"], "model_type": "llama", "torch_dtype": "bfloat16",
  "vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
  "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-05,
  "tie_word_embeddings": false, "max_position_embeddings": 131072, "rope_theta": 500000.0,
  "rope_scaling": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0,
                   "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
}
)"},
    {"qwen3-30b-a3b", R"({
  "architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "torch_dtype": "bfloat16",
  "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 48,
  "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "rms_norm_eps": 1e-06,
  "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
  "norm_topk_prob": true, "tie_word_embeddings": false, "max_position_embeddings": 40960,
  "rope_theta": 1000000.0
}
)"},
});

std::string_view config_text(std::string_view shape) {
  for (const Shape& known : kShapes) {
    if (known.name == shape) return known.config;
  }
  if (shape.find('{') != std::string_view::npos) return shape;
  fail("there is no model shape {}: choose from {}", quote(shape),
       fmt::join(random_model_shapes(), ", "));
}

DType read_dtype(const Config& config) {
  const char* key = config.has("dtype") ? "dtype" : "torch_dtype";
  const std::string name = config.find_text(key).value_or("bfloat16");
  if (name == "bfloat16") return DType::kBF16;
  if (name == "float16") return DType::kF16;
  if (name == "float32") return DType::kF32;
  config.refuse(key, "it must be bfloat16, float16 or float32");
}

/// Makes up whatever is asked for, under the names that transformers would save it with.
class RandomWeights final : public WeightStore {
 public:
  RandomWeights(DType dtype, double deviation)
      : dtype_(dtype), deviation_(static_cast<float>(deviation)) {}

  TensorSource get(const WeightRequest& request) override {
    return make("model." + request.name, request.shape, request.typical_value);
  }
  TensorSource embedding(const std::vector<int64_t>& shape, bool /*tied*/) override {
    embedding_ = get({kEmbeddingName, shape});
    return embedding_;
  }
  TensorSource head(const std::vector<int64_t>& shape, bool tied) override {
    return tied ? embedding_ : make(kHeadName, shape, 0);
  }

  [[nodiscard]] const std::vector<TensorSource>& made() const { return made_; }

 private:
  TensorSource make(const std::string& name, const std::vector<int64_t>& shape, float mean) {
    return made_.emplace_back(random_tensor({name, dtype_, shape, mean, deviation_}));
  }

  DType dtype_;
  float deviation_;
  TensorSource embedding_;
  std::vector<TensorSource> made_;
};

struct MadeUp {
  Model model;
  std::vector<TensorSource> tensors;
};

MadeUp make_up(std::string_view shape) {
  const Config config = Config::parse(config_text(shape), "the model's shape");
  const Architecture architecture(config);
  if (architecture.is_encoder()) fail("made-up weights are for models that generate");
  if (architecture.quantisation()) fail("made-up weights cannot be quantised");
  RandomWeights weights(
      read_dtype(config),
      architecture.text().find_number("initializer_range", {0, 1}).value_or(0.02));
  Model model = architecture.build(weights);
  apply_generation_config(config, model);
  return {std::move(model), weights.made()};
}

}  // namespace

std::vector<std::string_view> random_model_shapes() {
  std::vector<std::string_view> names;
  names.reserve(kShapes.size());
  for (const Shape& shape : kShapes) names.push_back(shape.name);
  return names;
}

Model random_model(std::string_view shape) {
  auto [model, tensors] = make_up(shape);
  std::ranges::sort(tensors, {}, &TensorSource::name);
  model.stored = std::move(tensors);
  return std::move(model);
}

void write_random_model(std::string_view shape, const std::filesystem::path& folder) {
  const std::vector<TensorSource> tensors = make_up(shape).tensors;
  StagedOutput staged(folder);
  create_folder(staged.path());
  OutputFile config(staged.path() / "config.json");
  config.write(std::as_bytes(std::span(config_text(shape))));
  config.finish();
  write_safetensors(staged.path() / "model.safetensors", tensors, {{"format", "pt"}});
  staged.commit();
}

}  // namespace tare
