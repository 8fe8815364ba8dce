#include "llm/models/adapter.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <regex>

#include "compiler/ops.h"
#include "core/error.h"
#include "core/files/file.h"
#include "core/files/untrusted_text.h"
#include "io/config.h"
#include "layouts/encodings.h"
#include "layouts/recode.h"
#include "llm/models/weight_store.h"

namespace tare {
namespace {

constexpr int kMaxRank = 4096;
constexpr size_t kMaxModuleName = 256;
constexpr std::string_view kHeadModule = "lm_head";

/// Settings that change what an adapter computes, or that bring other weights.
void refuse_features(const Config& config) {
  if (config.text("peft_type") != "LORA") config.refuse("peft_type", "only LORA adapters work");
  for (const char* key : {"use_dora", "use_qalora", "lora_bias", "use_bdlora", "fan_in_fan_out",
                          "modules_to_save", "layer_replication", "trainable_token_indices",
                          "target_parameters", "alora_invocation_tokens", "arrow_config"}) {
    if (config.has(key) && !config.equals(key, "false") && !config.equals(key, "[]")) {
      config.refuse(key, "that is not supported: merge the adapter with PEFT");
    }
  }
  if (config.find_text("bias").value_or("none") != "none")
    config.refuse("bias", "trained biases are not supported");
  const char* start = "init_lora_weights";
  const auto is = [&](const char* value) { return config.equals(start, value); };
  if (config.has(start) &&
      std::ranges::none_of(
          std::array{"true", "false", R"("gaussian")", R"("eva")", R"("orthogonal")"}, is)) {
    config.refuse(start,
                  "that changes the base's weights: have PEFT convert the adapter to plain LoRA");
  }
}

/// PEFT takes the keys of `alpha_pattern` as regular expressions for the end of a module's name.
class Alphas {
 public:
  explicit Alphas(const Config& config)
      : config_(config), usual_(config.find_number("lora_alpha", kRange).value_or(8)) {
    const Config patterns = config.child("alpha_pattern");
    for (const std::string& key : patterns.keys()) {
      try {
        if (key.size() > kMaxModuleName || key.find('{') != key.npos) {
          patterns.refuse(key, "a key may have 256 characters, and no counted repeats");
        }
        by_pattern_.emplace_back(std::regex("(?:^|\\.)(?:" + key + ")$", kLinearTime),
                                 patterns.number(key, kRange));
      } catch (const std::regex_error&) {
        patterns.refuse(key, "its key is no regular expression");
      }
    }
  }

  [[nodiscard]] double of(const std::string& module) const {
    std::optional<double> found;
    for (const auto& [pattern, alpha] : by_pattern_) {
      if (!std::regex_search(module, pattern)) continue;
      if (found.value_or(alpha) != alpha)
        config_.refuse("alpha_pattern", "it gives " + quote(module) + " two values");
      found = alpha;
    }
    return found.value_or(usual_);
  }

 private:
  static constexpr Range<double> kRange{-1e9, 1e9};
  static constexpr auto kLinearTime = std::regex::ECMAScript | std::regex_constants::__polynomial;

  Config config_;
  double usual_;
  std::vector<std::pair<std::regex, double>> by_pattern_;
};

/// What an adapter's file has for one module.
struct Factors {
  std::optional<TensorSource> down;
  std::optional<TensorSource> up;
  std::optional<TensorSource> base;  ///< PEFT saves a copy of a head that it adapts.
};

std::map<std::string, Factors> read_factors(const std::filesystem::path& folder) {
  std::map<std::string, Factors> modules;
  constexpr std::string_view kPrefix = "base_model.model.";
  for (auto& [name, tensor] : open_checkpoint(folder).tensors) {
    const std::string inner = name.substr(name.starts_with(kPrefix) ? kPrefix.size() : 0);
    const auto is_role = [&](const auto& role) { return inner.ends_with(role.first); };
    static const std::map<std::string_view, std::optional<TensorSource> Factors::*> roles = {
        {".lora_A.weight", &Factors::down},
        {".lora_B.weight", &Factors::up},
        {".lora_A.default.weight", &Factors::down},
        {".lora_B.default.weight", &Factors::up},
        {".base_layer.weight", &Factors::base}};
    const auto role = std::ranges::find_if(roles, is_role);
    const bool is_plain_copy = inner.ends_with(kEmbeddingName) || inner == kHeadName;
    if ((role == roles.end() && !is_plain_copy) || inner.size() > kMaxModuleName ||
        inner.find(".experts.") != inner.npos) {
      fail("{} has {}, but only the linear layers outside experts can be adapted", folder.string(),
           quote(name));
    }
    tensor.name = fmt::format("{}: {}", folder.string(), quote(tensor.name));
    require_matrix(tensor);
    const size_t ending = is_plain_copy ? std::strlen(".weight") : role->first.size();
    modules[inner.substr(0, inner.size() - ending)].*
        (is_plain_copy ? &Factors::base : role->second) = tensor;
  }
  if (modules.empty()) fail("{} has no weights", folder.string());
  return modules;
}

/// A base with more layers would take every update of the adapter, and lack others.
void require_every_layer(const Config& config, const std::map<std::string, TensorSource*>& matrices,
                         int number) {
  if (config.has("layers_to_transform") || config.has("exclude_modules")) return;
  const std::vector<std::string> targets = config.texts("target_modules");
  for (const auto& [module, matrix] : matrices) {
    const bool is_target = module.starts_with("layers.") &&
                           module.find(".experts.") == module.npos &&
                           std::ranges::count(targets, module.substr(module.rfind('.') + 1)) > 0;
    if (is_target && std::ranges::count(matrix->updates, number, &LowRankUpdate::adapter) == 0) {
      config.refuse("target_modules",
                    "the adapter has nothing for " + quote(module) + ", so it is for another base");
    }
  }
}

TensorSource merged(TensorSource matrix) {
  struct Term {
    float scale;
    std::vector<float> down;
    std::vector<float> up;
  };
  auto terms = std::make_shared<std::vector<Term>>();
  for (const LowRankUpdate& update : std::exchange(matrix.updates, {})) {
    terms->push_back({update.scale, read_floats(*update.down), read_floats(*update.up)});
  }
  TensorSource sum = matrix;
  sum.read = [matrix, terms](int64_t offset, std::span<std::byte> into) {
    // A file is written in chunks, which begin and end inside rows.
    const int64_t columns = matrix.shape[1];
    const int64_t row_bytes = columns * bytes_of(matrix.dtype);
    const int64_t first = offset / row_bytes;
    std::vector<float> rows((ceil_div(offset + std::ssize(into), row_bytes) - first) * columns);
    read_rows(matrix, first, rows);
    for (const auto& [scale, down, up] : *terms) {
      const int64_t rank = std::ssize(down) / columns;
      for (int64_t i = 0; i < std::ssize(rows) / columns * rank; ++i) {
        const float factor = scale * up[first * rank + i];
        float* row = &rows[i / rank * columns];
        std::transform(row, row + columns, &down[i % rank * columns], row,
                       [factor](float weight, float value) { return weight + factor * value; });
      }
    }
    with_type(matrix.dtype, [&]<class T>(T) {
      std::vector<T> rounded(rows.size());
      std::ranges::transform(rows, rounded.begin(), narrow<T>);
      std::ranges::copy(std::as_bytes(std::span(rounded)).subspan(offset % row_bytes, into.size()),
                        into.begin());
    });
  };
  return sum;
}

}  // namespace

void attach_adapter(const std::filesystem::path& folder, int number, Checkpoint& checkpoint) {
  const Config config = Config::read(folder / "adapter_config.json");
  refuse_features(config);
  const Alphas alphas(config);
  const std::map<std::string, Factors> modules = read_factors(folder);

  std::map<std::string, TensorSource*> matrices;
  for (auto& [name, tensor] : checkpoint.tensors) {
    const std::string_view inner = unwrapped(name);
    if (inner.ends_with(".weight"))
      matrices[std::string(inner.substr(0, inner.rfind('.')))] = &tensor;
  }
  // A tied head is the embedding's tensor under a second key.
  const std::string head(kHeadModule);
  if (modules.contains(head) && !matrices.contains(head) && matrices.contains("embed_tokens")) {
    matrices[head] = &(checkpoint.tensors[kHeadName] = *matrices["embed_tokens"]);
  }

  for (const auto& [module, factors] : modules) {
    const auto found = matrices.find(std::string(unwrapped(module)));
    if (found == matrices.end()) {
      fail("{} is for another base: this one has no {}", folder.string(), quote(module));
    }
    TensorSource& matrix = *found->second;
    const auto& [down, up, base] = factors;
    if (base && (base->shape != matrix.shape || read_floats(*base) != decode_rows(matrix))) {
      fail("{} differs from the base's, and that is not supported", base->name);
    }
    if (!down && !up) continue;
    if (!down || !up || down->shape[0] != up->shape[1] || down->shape[0] > kMaxRank) {
      fail("{}: {} needs a lora_A and a lora_B of one rank, up to {}", folder.string(),
           quote(module), kMaxRank);
    }
    if (const std::vector shape = {up->shape[0], down->shape[1]}; shape != matrix.shape) {
      fail("{} is for another base: its {} has the shape {}, and this one's {}", folder.string(),
           quote(module), shape, matrix.shape);
    }
    const auto rank = static_cast<double>(down->shape[0]);
    const double scale = alphas.of(module) / (config.flag("use_rslora") ? std::sqrt(rank) : rank);
    matrix.updates.push_back({number, static_cast<float>(scale),
                              std::make_shared<TensorSource>(*down),
                              std::make_shared<TensorSource>(*up)});
  }
  require_every_layer(config, matrices, number);
}

void merge_updates(Checkpoint& checkpoint) {
  for (auto& [name, tensor] : checkpoint.tensors) {
    if (tensor.updates.empty()) continue;
    if (tensor.name != name)
      fail("an adapter of a head that is tied to the embedding cannot be merged");
    if (!tensor.encoding.is_plain())
      fail("{} is quantised: merge the adapter into its source", name);
    tensor = merged(std::move(tensor));
  }
}

void require_applied(const Graph& graph, std::set<std::string> factors) {
  for (const Node& node : graph.nodes()) {
    if (!node.is<op::Linear>()) continue;
    for (const LowRankUpdate& update : node.matrix->updates) factors.erase(update.down->name);
  }
  if (!factors.empty()) fail("{} adapts a weight that is no plain linear layer", *factors.begin());
}

}  // namespace tare
