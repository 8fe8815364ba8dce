#include "llm/models/pooling.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/files/file.h"
#include "core/files/untrusted_text.h"
#include "llm/models/rope.h"

namespace tare {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxModules = 64;
constexpr std::string_view kGgufPooling = "gguf_pooling";

struct PoolingName {
  std::string_view name;
  std::string_view old_key;  ///< Before version 5.4, each mode had a flag.
  Pooling mode;
};

/// In the order in which the flags' results are joined.
constexpr auto kPoolingNames = std::to_array<PoolingName>({
    {"cls", "pooling_mode_cls_token", Pooling::kFirst},
    {"max", "pooling_mode_max_tokens", Pooling::kMax},
    {"mean", "pooling_mode_mean_tokens", Pooling::kMean},
    {"mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens", Pooling::kRootMean},
    {"weightedmean", "pooling_mode_weightedmean_tokens", Pooling::kWeightedMean},
    {"lasttoken", "pooling_mode_lasttoken", Pooling::kLast},
});

Config read_if_present(const fs::path& file) {
  return is_present(file) ? Config::read(file) : Config::parse("{}", file.string());
}

std::string class_in(const std::string& dotted) { return dotted.substr(dotted.rfind('.') + 1); }

/// An entry of modules.json.
struct Module {
  Config entry;
  std::string kind;
  fs::path folder;
};

std::vector<Module> read_modules(const fs::path& folder) {
  const fs::path file = folder / "modules.json";
  if (!is_present(file)) return {};
  std::vector<Module> modules;
  for (const Config& entry : Config::read_list(file)) {
    const std::string path = entry.find_text("path").value_or("");
    if (!path.empty() && !stays_inside_folder(path))
      entry.refuse("path", "it must lie inside the folder");
    const std::string type = entry.text("type");
    modules.push_back(
        {entry, type.starts_with("sentence_transformers.") ? class_in(type) : "", folder / path});
    if (modules.size() > kMaxModules) fail("{} has over {} modules", file.string(), kMaxModules);
  }
  return modules;
}

bool is_classifier(const Config& config) {
  return std::ranges::any_of(config.texts("architectures"), [](const std::string& name) {
    return name.ends_with("ForSequenceClassification");
  });
}

Activation torch_activation(const Config& config, std::string_view key, Activation otherwise) {
  if (!config.has(key)) return otherwise;
  static const std::map<std::string, Activation> known = {
      {"Identity", Activation::kNone},   {"Tanh", Activation::kTanh}, {"ReLU", Activation::kRelu},
      {"Sigmoid", Activation::kSigmoid}, {"GELU", Activation::kGelu}, {"SiLU", Activation::kSilu}};
  const auto found = known.find(class_in(config.text(key)));
  if (found == known.end())
    config.refuse(key, "only Identity, Tanh, ReLU, Sigmoid, GELU and SiLU work");
  return found->second;
}

op::Pool read_pooling(const Config& config) {
  op::Pool pooling{{}, config.find_flag("include_prompt").value_or(true)};
  for (const std::string& name : config.texts("pooling_mode")) {
    const auto* known = std::ranges::find(kPoolingNames, name, &PoolingName::name);
    if (known == kPoolingNames.end() || pooling.modes.size() == kPoolingNames.size()) {
      config.refuse("pooling_mode", "there is no such mode");
    }
    pooling.modes.push_back(known->mode);
  }
  for (const PoolingName& known : kPoolingNames) {
    if (!config.has("pooling_mode") && config.flag(known.old_key))
      pooling.modes.push_back(known.mode);
  }
  if (pooling.modes.empty()) pooling.modes = {Pooling::kMean};
  return pooling;
}

/// As torch's, whose least divisor is 1e-12.
Value to_unit_length(TokenGraph& graph, Value x) {
  const int width = graph.width(x);
  const std::vector<float> gains(width, static_cast<float>(1 / std::sqrt(width)));
  return graph.rms_norm(x, {"gains", DType::kF32, {width}, std::as_bytes(std::span(gains))},
                        {1e-24F / static_cast<float>(width)});
}

/// A Dense or a LayerNorm module, whose weights are in its own folder.
Value add_weighted_module(TokenGraph& graph, Value x, const Module& module) {
  const Config config = Config::read(module.folder / "config.json");
  CheckpointWeights weights(open_checkpoint(module.folder), module.folder.string());
  const auto get = [&](const std::string& name, std::vector<int64_t> shape) {
    TensorSource tensor = weights.outer({name, std::move(shape)});
    tensor.name = (module.folder / name).string();
    return tensor;
  };
  const int width = graph.width(x);
  if (module.kind == "LayerNorm")
    return graph.layer_norm(x, get("norm.weight", {width}), get("norm.bias", {width}));
  if (config.flag("use_residual")) config.refuse("use_residual", "that is not supported");
  const int outputs = config.integer("out_features", {1, 1 << 20});
  x = graph.linear(x, get("linear.weight", {outputs, width}));
  if (config.find_flag("bias").value_or(true)) x = graph.add_bias(x, get("linear.bias", {outputs}));
  return graph.activate(x, torch_activation(config, "activation_function", Activation::kTanh));
}

void add_embedding(const fs::path& folder, const Config& config, bool is_encoder, TokenGraph& graph,
                   Value x) {
  // GGUF does not say whether to normalise, and llama.cpp's server does.
  if (config.has(kGgufPooling)) {
    to_unit_length(graph, graph.pool(x, read_pooling(config.child(kGgufPooling))));
    return;
  }
  const std::vector<Module> modules = read_modules(folder);
  if (modules.empty()) {
    x = graph.pool(x, {{is_encoder ? Pooling::kMean : Pooling::kLast}});
    if (!is_encoder) to_unit_length(graph, x);
    return;
  }
  if (modules[0].kind != "Transformer" || modules[0].folder != folder / "" || modules.size() < 2 ||
      modules[1].kind != "Pooling") {
    fail("{}/modules.json must begin with the folder's own Transformer, and then a Pooling",
         folder.string());
  }
  x = graph.pool(x, read_pooling(Config::read(modules[1].folder / "config.json")));
  for (const Module& module : std::span(modules).subspan(2)) {
    if (module.kind == "Normalize") {
      x = to_unit_length(graph, x);
    } else if (module.kind == "Dense" || module.kind == "LayerNorm") {
      x = add_weighted_module(graph, x, module);
    } else if (module.kind != "Dropout") {
      module.entry.refuse("type",
                          "only Dense, LayerNorm, Dropout and Normalize work after Pooling");
    }
  }
  const auto kept = read_if_present(folder / "config_sentence_transformers.json")
                        .find_integer("truncate_dim", {1, 1 << 20});
  if (kept && *kept < graph.width(x)) graph.slice(x, 0, *kept);
}

void add_score(const fs::path& folder, const Config& config, CheckpointWeights& weights,
               Model& model, Value x) {
  if (config.child("id2label").keys().size() != 1) {
    config.refuse("id2label", "a model that reranks must have one label");
  }
  TokenGraph& graph = model.graph;
  const int hidden = graph.width(x);
  const auto dense = [&](const std::string& name, int outputs, bool is_inner = false) {
    const auto get = [&](const WeightRequest& request) {
      return is_inner ? weights.get(request) : weights.outer(request);
    };
    x = graph.linear(x, get({name + ".weight", {outputs, hidden}}));
    x = graph.add_bias(x, get({name + ".bias", {outputs}}));
  };
  const bool is_bert = model.family == "bert";
  if (is_bert || model.family.ends_with("roberta")) {
    x = graph.pool(x, {{Pooling::kFirst}});
    dense(is_bert ? "pooler.dense" : "classifier.dense", hidden, is_bert);
    x = graph.activate(x, Activation::kTanh);
    dense(is_bert ? "classifier" : "classifier.out_proj", 1);
  } else {
    x = graph.pool(x, {{Pooling::kLast}});
    x = graph.linear(x, weights.outer({"score.weight", {1, hidden}}));
  }
  // Each version of sentence-transformers has put it elsewhere.
  Activation last =
      torch_activation(config, "sbert_ce_default_activation_function", Activation::kSigmoid);
  last = torch_activation(config.child("sentence_transformers"), "activation_fn", last);
  graph.activate(x, torch_activation(read_if_present(folder / "config_sentence_transformers.json"),
                                     "activation_fn", last));
}

}  // namespace

ModelTask settle_task(const fs::path& folder, const Config& config, bool is_encoder,
                      ModelTask asked) {
  if (asked == ModelTask::kGenerate && is_encoder) {
    config.refuse("model_type", "such a model embeds or reranks, and cannot generate");
  }
  if (asked == ModelTask::kRerank && !is_classifier(config)) {
    config.refuse("architectures", "a model that reranks is one ForSequenceClassification");
  }
  if (asked != ModelTask::kAuto) return asked;
  const auto is_pooling = [](const Module& module) {
    return module.kind == "Pooling" && is_present(module.folder);
  };
  if (std::ranges::any_of(read_modules(folder), is_pooling)) return ModelTask::kEmbed;
  if (is_classifier(config)) return ModelTask::kRerank;
  return is_encoder || config.has(kGgufPooling) ? ModelTask::kEmbed : ModelTask::kGenerate;
}

void add_pooling(const fs::path& folder, const Config& config, bool is_encoder,
                 CheckpointWeights& weights, Model& model) {
  const Value hidden_states{static_cast<int>(model.graph.nodes().size()) - 1};
  if (model.task == ModelTask::kEmbed) {
    add_embedding(folder, config, is_encoder, model.graph, hidden_states);
  } else {
    add_score(folder, config, weights, model, hidden_states);
  }
  // A tokenizer without a limit declares 1e30.
  auto declared = read_if_present(folder / "sentence_bert_config.json")
                      .find_number("max_seq_length", {1, 1e300});
  if (!declared)
    declared = read_if_present(folder / "tokenizer_config.json")
                   .find_number("model_max_length", {1, 1e300});
  model.context_length =
      static_cast<int>(std::min<double>(declared.value_or(1e300), model.context_length));
}

}  // namespace tare
