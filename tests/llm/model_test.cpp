// What is accepted and what is refused. tests/python/test_families.py checks the logits.
#include "llm/models/model.h"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <set>

#include "core/random_tensor.h"
#include "io/safetensors.h"
#include "llm/models/rope.h"
#include "support/errors.h"
#include "support/safetensors.h"
#include "support/temp_folder.h"
#include "tare/random_model.h"

namespace tare {
namespace {

namespace fs = std::filesystem;

constexpr const char* kEmbedding = "model.embed_tokens.weight";
constexpr const char* kHead = "lm_head.weight";
constexpr const char* kTied = R"("tie_word_embeddings": true)";

/// A small Llama, with `changes` in place of its own settings.
std::string config_with(std::string_view changes = "") {
  return fmt::format(
      R"({{"model_type": "llama", "vocab_size": 50, "hidden_size": 16, "intermediate_size": 24,
      "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2{}{}}})",
      changes.empty() ? "" : ",", changes);
}

const TensorSource& table_of(const Model& model) { return *model.graph.nodes().front().matrix; }

const TensorSource& head_of(const Model& model) { return *model.graph.nodes().back().matrix; }

class ModelFolder : public testing::Test {
 protected:
  ModelFolder() {
    write_random_model(config_with(), folder.path() / "original");
    tensors = open_safetensors(folder.path() / "original/model.safetensors");
  }

  TensorSource& tensor(std::string_view name) {
    return *std::ranges::find(tensors, name, &TensorSource::name);
  }
  void remove(std::string_view name) {
    std::erase_if(tensors, [&](const TensorSource& tensor) { return tensor.name == name; });
  }

  Model open(std::string_view changes = "") {
    folder.write("config.json", config_with(changes));
    fs::remove(folder.path() / "model.safetensors");
    write_safetensors(folder.path() / "model.safetensors", tensors);
    return open_model(folder.path());
  }

  TempFolder folder;
  std::vector<TensorSource> tensors;
};

TEST_F(ModelFolder, HoldsTheSameWeightsAsTheRandomModel) {
  const Model model = open();
  EXPECT_EQ(model.family, "llama");
  EXPECT_EQ(model.vocabulary, 50);
  EXPECT_EQ(model.context_length, 2048);
  EXPECT_EQ(model.dtype, DType::kBF16);
  EXPECT_TRUE(model.notes.empty());
  EXPECT_EQ(read_floats(head_of(model)), read_floats(head_of(random_model(config_with()))));
  EXPECT_TRUE(fails_with([&] { write_random_model("llama-1b", folder.path() / "original/"); },
                         {"already exists"}));
}

TEST_F(ModelFolder, HoldsATiedHeadOnceHoweverItIsStored) {
  EXPECT_EQ(head_of(open(kTied)).name, kHead) << "a head with other values is not tied";
  tensor(kHead).read = tensor(kEmbedding).read;
  EXPECT_EQ(head_of(open(kTied)).name, kEmbedding);
  remove(kHead);
  EXPECT_EQ(head_of(open(kTied)).name, kEmbedding);
  EXPECT_TRUE(fails_with([&] { open(); }, {"lacks the weight lm_head.weight"}));
  tensor(kEmbedding).name = kHead;
  EXPECT_EQ(table_of(open(kTied)).name, kHead);
}

TEST_F(ModelFolder, NamesAWeightThatIsMisshapenQuantisedOrMissing) {
  const std::string name = "model.layers.1.mlp.up_proj.weight";
  tensor(name).shape = {16, 24};
  EXPECT_TRUE(fails_with([&] { open(); }, {name, "[16, 24]", "implies [24, 16]"}));
  tensor(name).dtype = DType::kI16;
  EXPECT_TRUE(fails_with([&] { open(); }, {name, "I16"}));
  remove(name);
  EXPECT_TRUE(fails_with([&] { open(); }, {folder.path().string(), "lacks", name}));
}

TEST_F(ModelFolder, NotesWeightsThatGoUnused) {
  tensors.push_back(random_tensor({"model.layers.0.self_attn.rotary_emb.inv_freq", {}, {2}}));
  EXPECT_TRUE(open().notes.empty());
  const std::vector<std::string> notes = open(R"("num_hidden_layers": 1)").notes;
  ASSERT_EQ(notes.size(), 1);
  EXPECT_NE(notes[0].find("9 of the weights, such as \"model.layers.1."), std::string::npos);
}

TEST_F(ModelFolder, GathersEndTokensAndGenerationDefaults) {
  EXPECT_TRUE(open().end_tokens.empty());
  EXPECT_EQ(open(R"("top_k": 7)").generation.top_k, 7);
  folder.write("generation_config.json",
               R"({"eos_token_id": [9, 3, -1, 50], "do_sample": true, "temperature": 0.5,
                   "top_k": -1, "num_beams": 1, "no_repeat_ngram_size": 3})");
  const Model model = open(R"("eos_token_id": 7)");
  EXPECT_EQ(model.end_tokens, (std::vector<int32_t>{3, 7, 9}));
  EXPECT_EQ(model.generation.do_sample, true);
  EXPECT_EQ(model.generation.temperature, 0.5F);
  EXPECT_EQ(model.generation.top_k, 0);
  EXPECT_FALSE(model.generation.top_p);
  EXPECT_EQ(model.generation.rules->no_repeat_ngram_size, 3);
  EXPECT_TRUE(model.notes.empty());

  folder.write("generation_config.json", R"({"top_p": 95})");
  EXPECT_TRUE(fails_with([&] { open(); }, {"generation_config.json", "top_p", "95"}));
}

TEST_F(ModelFolder, RefusesOptionsByNameBeforeAskingForAWeight) {
  tensors.clear();
  const std::string gemma = R"("model_type": "gemma3_text", )";
  const std::vector<std::pair<std::string, std::string>> cases = {
      {R"("model_type": "mamba")", "\"mamba\", but the families that work are bert, deepseek"},
      {R"("model_type": null)", "\"model_type\" is missing"},
      {R"("quantization_config": {"quant_method": "hqq"})", "hqq"},
      {R"("quantization": {"bits": 4})", "quantization"},
      {R"("rope_scaling": {"type": "axial", "factor": 2})", "axial"},
      {R"("rope_parameters": {"rope_type": "longrope"})", "short_factor"},
      {R"("rope_scaling": {"rope_type": "llama3", "factor": 8})", "rope_scaling.low_freq_factor"},
      {R"("rope_parameters": {"full_attention": {}})", "one rope for all layers"},
      {R"("rope_theta": NaN)", "rope_theta"},
      {R"("partial_rotary_factor": 0.5)", "partial_rotary_factor"},
      {R"("hidden_act": "mish")", "\"mish\""},
      {R"("is_causal": false)", "is_causal"},
      {R"("per_layer_config": {"0": {}})", "per_layer_config"},
      {R"("num_hidden_layers": 1000000000)", "num_hidden_layers"},
      {R"("vocab_size": -1)", "vocab_size"},
      {R"("num_attention_heads": 0)", "num_attention_heads"},
      {R"("num_key_value_heads": 3)", "must divide the 4 heads"},
      {R"("head_dim": 514)", "from 2 to 512"},
      {R"("head_dim": 5)", "even"},
      {R"("hidden_size": 4096)", "would have 1024"},
      {R"("model_type": "qwen3", "layer_types": ["full_attention"])", "has 2 layers"},
      {R"("model_type": "qwen3", "layer_types": ["full_attention", "linear_attention"])",
       "linear_attention"},
      {R"("model_type": "mistral", "sliding_window": 0)", "sliding_window"},
      {gemma + R"("use_bidirectional_attention": true)", "use_bidirectional_attention"},
      {gemma + R"("attn_logit_softcapping": 50)", "attn_logit_softcapping"},
      {gemma + R"("sliding_window": null)", "layer 0 needs one"},
      {gemma + R"("rope_parameters": {"factor": 8})", "rope_parameters.factor"},
      {R"("model_type": "gemma3")", "text_config"},
      {R"("model_type": "gemma3", "text_config": {"model_type": "llama"})", "must be gemma3_text"},
  };
  for (const auto& one : cases) {
    EXPECT_TRUE(fails_with([&] { open(one.first); }, {"config.json", one.second})) << one.first;
  }
}

TEST_F(ModelFolder, RefusesWhatIsNotAWholeModel) {
  const auto refuses = [&](const fs::path& path, std::string_view cause) {
    return fails_with([&] { open_model(path); }, {path.string(), cause});
  };
  EXPECT_TRUE(refuses(folder.path() / "absent", "No such file"));
  EXPECT_TRUE(refuses(folder.path(), "config.json"));
  EXPECT_TRUE(
      refuses(folder.path() / "original/model.safetensors", "a model is GGUF, or a folder"));
  folder.write("adapter_config.json", "{}");
  EXPECT_TRUE(refuses(folder.path(), "give this as its lora"));
}

TEST(RandomModel, HasTheParameterCountsOfLlama) {
  const auto matrix_values = [](const Model& model) {
    std::set<std::string> seen = {table_of(model).name};
    int64_t values = table_of(model).elements();
    for (const Node& node : model.graph.nodes()) {
      if (node.is<op::Linear>() && seen.insert(node.matrix->name).second) {
        values += node.matrix->elements();
      }
    }
    return values;
  };
  // The published counts, less the norms.
  EXPECT_EQ(matrix_values(random_model("llama-1b")), 1'235'814'400 - 33 * 2048);
  EXPECT_EQ(matrix_values(random_model("llama-8b")), 8'030'261'248 - int64_t{65} * 4096);
  EXPECT_TRUE(fails_with([] { random_model("llama-2b"); }, {"llama-2b", "llama-1b, llama-8b"}));
}

TEST(RandomModel, TakesItsTypeFromEitherSpelling) {
  EXPECT_EQ(random_model(config_with(R"("dtype": "float16")")).dtype, DType::kF16);
  EXPECT_EQ(random_model(config_with(R"("torch_dtype": "float32")")).dtype, DType::kF32);
}

TEST(Rope, HasTheFrequenciesThatTransformersComputes) {
  const auto frequencies = [](std::string_view scaling) {
    const std::string text = fmt::format(
        R"({{"rope_theta": 5e5, "max_position_embeddings": 32768, "rope_scaling": {}}})", scaling);
    return read_rope(Config::parse(text, "config"), 16).frequencies;
  };
  EXPECT_EQ(frequencies(R"({"rope_type": "llama3", "factor": 32, "low_freq_factor": 1,
                            "high_freq_factor": 4, "original_max_position_embeddings": 8192})"),
            (std::vector{1.0F, 0.19392276F, 0.03760603F, 0.007292665F, 0.0004295567F, 8.570256e-06F,
                         1.6619674e-06F, 3.222933e-07F}));
  EXPECT_EQ(frequencies(R"({"type": "yarn", "factor": 4})"),
            (std::vector{1.0F, 0.19392276F, 0.03760603F, 0.007292665F, 0.0010606601F, 0.0001371241F,
                         1.3295739e-05F, 2.5783463e-06F}));
}

TEST(Rope, YarnStretchesTheContextEvenIfTheConfigurationDoesNot) {
  const Model model =
      random_model(config_with(R"("rope_scaling": {"type": "yarn", "factor": 4.0})"));
  EXPECT_EQ(model.context_length, 4 * 2048);
}

}  // namespace
}  // namespace tare
